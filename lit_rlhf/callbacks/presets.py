"""callbacks/recommended.yaml in Python. A test holds the two equal."""

from lit_rlhf.callbacks.add_sft_loss import AddSFTLoss
from lit_rlhf.callbacks.base import StabilityCallback
from lit_rlhf.callbacks.early_stop import EarlyStop
from lit_rlhf.callbacks.gradient_guard import GradientGuard
from lit_rlhf.callbacks.leash import Leash
from lit_rlhf.callbacks.lr_backoff import LRBackoff
from lit_rlhf.callbacks.rollback import Rollback
from lit_rlhf.callbacks.sampler_guard import SamplerGuard
from lit_rlhf.callbacks.step_brake import StepBrake
from lit_rlhf.callbacks.warn import Warn
from lit_rlhf.conditions import Above, Collapse, LossSpike, NoLearning, Overfitting, Spike
from lit_rlhf.conditions.metric_names import SCORE_STD, STEP_KL, VALIDATION_LOSS
from lit_rlhf.conditions.standard import standard_conditions


def recommended() -> list[StabilityCallback]:
    """The callbacks to start with, on any model and task. Those that are for another task leave the run."""
    rl, supervised = ["rl"], ["sft", "reward", "dpo"]
    return [
        GradientGuard(),
        Rollback(LossSpike(), name="LossSpike", forgive_after=100, tasks=supervised),
        EarlyStop(
            Overfitting(optional=True), name="Overfitting", best=VALIDATION_LOSS, mode="min", calm=1, tasks=supervised
        ),
        AddSFTLoss(tasks=["dpo"]),
        StepBrake(["kl/step > 0.1", Spike(SCORE_STD, 10, floor=10, lookback=100)], tasks=rl),
        LRBackoff(
            ["kl/step > 0.5", Above(STEP_KL, 0.1, after_step=1), Above(STEP_KL, 0.02, patience=3)],
            aim=0.01,
            recover_after=5,
            recover_below=0.00025,
            policy_only=True,
            tasks=rl,
        ),
        SamplerGuard(tasks=rl),
        Leash(
            Collapse(drift=0.1, diversity_loss=0.08, length_factor=1.3, surprise=0.3),
            shorten_when=Collapse(drift=0.15, diversity_loss=0.15, surprise=0.5),
            after_rollbacks=2,
            tasks=rl,
        ),
        Warn(NoLearning(), name="NoLearning", tasks=rl),
        Rollback(
            list(standard_conditions().values()),
            lr_factor=0.7,
            repeat_lr_factor=0.4,
            policy_only=True,
            kl_factor=1,
            kl_floor=0,
            mend_reward=True,
            forgive_after=100,
            tasks=rl,
        ),
    ]
