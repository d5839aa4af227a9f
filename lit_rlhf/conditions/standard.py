"""The conditions on which recommended.yaml rolls back, for the report to judge by. A test holds the two equal."""

from lit_rlhf.conditions.base import Condition
from lit_rlhf.conditions.collapse import Collapse, RewardHacking
from lit_rlhf.conditions.limits import Above, NonFinite
from lit_rlhf.conditions.metric_names import GRAD_NORM, SCORE, STEP_KL, TASK_SCORE, VALIDATION
from lit_rlhf.conditions.signs import (
    DeadGradient,
    EntropyBlowup,
    GradientClimb,
    LengthCollapse,
    LengthRunaway,
    NegativeKL,
    SamplerDrift,
)
from lit_rlhf.conditions.trends import Drop


def standard_conditions() -> dict[str, Condition]:
    return {
        "far hacking": RewardHacking(drift=1.2),
        "hacking": RewardHacking(patience=3),
        "collapse": Collapse(patience=3),
        "entropy": EntropyBlowup(),
        "short": LengthCollapse(),
        "long": LengthRunaway(),
        "climb": GradientClimb(),
        "dead": DeadGradient(),
        "sampler": SamplerDrift(),
        "negative kl": NegativeKL(),
        "task": Drop(TASK_SCORE, 0.25, smooth=5, optional=True),
        "score": Drop(SCORE, 0.25, smooth=5),
        "slow fall": Drop(SCORE, 0.2, smooth=20),
        "validation": Drop(VALIDATION, 0.15, optional=True),
        "step": Above(STEP_KL, 0.5),
        "actor": NonFinite(GRAD_NORM, patience=3),
        "critic": NonFinite("critic/grad_norm", patience=3, optional=True),
    }
