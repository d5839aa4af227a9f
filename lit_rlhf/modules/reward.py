"""Trains a reward model on preference pairs."""

from typing import Any, ClassVar

from lit_rlhf.algorithms.masked import masked
from lit_rlhf.algorithms.preference import bradley_terry
from lit_rlhf.errors import require_between
from lit_rlhf.host import PolicyArgument
from lit_rlhf.models.layout import Sequences
from lit_rlhf.modules.supervised import PAIR_METRICS, SupervisedModule, Targets, pair_metrics
from lit_rlhf.supervised_batch import SupervisedBatch
from lit_rlhf.training.runner import Result


class RewardModule(SupervisedModule):
    """Gives a language model a head with one score, and trains both with Bradley-Terry's loss.

    The loss is −log σ(chosen − rejected − margin). The model must be a causal one, or a reward model made from one. A
    new head starts at 0, and is trained whole under LoRA.

    The score is read at the last token that is not padding, as in transformers and TRL, so the result works unchanged
    as a `ClassifierReward` and as `model.critic`. One that was trained on plain text alone is saved without a chat
    template, so that it is given plain text again.

    Args:
        margin: By how much the chosen response is to outscore the rejected one. A pair's column `margin` adds to it.
        centring_coef: The coefficient of (chosen + rejected)², which keeps scores near 0. A usual one is 0.01.
    """

    task, usual_lr, loss_metrics = "reward", 1e-5, PAIR_METRICS
    trained_role = "reward_model"
    row_columns: ClassVar = {"margin": 0.0}

    def __init__(
        self, policy: PolicyArgument, *, margin: float = 0.0, centring_coef: float = 0.0, **options: Any
    ) -> None:
        require_between(0, margin=margin, centring_coef=centring_coef)
        super().__init__(policy, **options)
        self.margin, self.centring_coef = margin, centring_coef
        self.keep_options({"margin": margin, "centring_coef": centring_coef})

    def targets(self, data: SupervisedBatch) -> Targets:
        return Targets(data.batch.loss_mask, margin=data.batch.spread(data.columns["margin"] + self.margin))

    def loss(self, data: SupervisedBatch, sequences: Sequences, targets: Targets) -> Result:
        assert targets.margin is not None
        scores = masked(self.trained_network(sequences), targets.mask)  # which keeps one token of each row
        chosen, rejected = scores[0::2].sum(-1), scores[1::2].sum(-1)
        loss = bradley_terry(chosen, rejected, targets.margin[0::2, 0], self.centring_coef).sum() / data.pairs
        return Result([scores], loss, {"loss": loss.detach()} | pair_metrics(chosen, rejected, data.pairs))
