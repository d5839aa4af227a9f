"""Direct preference optimization."""

from typing import Any

from torch import Tensor

from lit_rlhf.algorithms.masked import masked
from lit_rlhf.algorithms.preference import DPO_LOSSES, dpo, ipo, robust_dpo
from lit_rlhf.errors import UsageError, require_between, require_choice, require_positive, warn_idle
from lit_rlhf.host import PolicyArgument
from lit_rlhf.models.layout import Sequences
from lit_rlhf.modules.supervised import PAIR_METRICS, SupervisedModule, Targets, pair_metrics
from lit_rlhf.supervised_batch import SupervisedBatch
from lit_rlhf.training.runner import Result


class DPOModule(SupervisedModule):
    """Trains a causal language model on preference pairs, against a frozen copy of its start.

    Under LoRA the reference is the model without its adapters. With h as the chosen side's log-ratio to the reference
    minus the rejected side's, the losses are:

    - `sigmoid`: −log σ(βh). Label smoothing blends in the loss of the flipped pair, as conservative DPO does.
    - `robust`: the same, but label smoothing removes the bias of flipped labels, as TRL's `robust` does.
    - `ipo`: (h − 1/2β)², with each log-ratio a mean over its tokens. Label smoothing has no effect.

    What the two sides share is computed once. A pair is never split between micro-batches, so both sides must fit in
    one.

    Args:
        beta: The inverse temperature. A higher one keeps the policy nearer to its start.
        loss_type: `sigmoid`, `ipo`, or `robust` for the unbiased correction of flipped labels.
        label_smoothing: The fraction of labels that are taken to be flipped, below 0.5.
        sft_coef: The coefficient of an added SFT loss on the chosen responses, which keeps them likely.
    """

    task, usual_lr, loss_metrics = "dpo", 1e-6, (*PAIR_METRICS, "sft_loss", "chosen_log_ratio")
    ruinous_lr, evaluates_with_reference = 1e-4, True

    def __init__(
        self,
        policy: PolicyArgument,
        *,
        beta: float = 0.1,
        loss_type: str = "sigmoid",
        label_smoothing: float = 0.0,
        sft_coef: float = 0.0,
        **options: Any,
    ) -> None:
        require_positive(beta=beta)
        require_choice("loss_type", loss_type, DPO_LOSSES)
        require_between(0, label_smoothing=label_smoothing, sft_coef=sft_coef)
        if label_smoothing >= 0.5:
            raise UsageError(f"label_smoothing must be below 0.5, at which labels say nothing; not {label_smoothing}.")
        if loss_type == "ipo":
            warn_idle("with the loss ipo", label_smoothing=label_smoothing or None)
        super().__init__(policy, **options)
        self.beta, self.loss_type, self.label_smoothing, self.sft_coef = beta, loss_type, label_smoothing, sft_coef
        self.keep_options(
            {"beta": beta, "loss_type": loss_type, "label_smoothing": label_smoothing, "sft_coef": sft_coef}
        )

    def targets(self, data: SupervisedBatch) -> Targets:
        reference = self.reference
        assert reference is not None
        (logprobs,) = self.runner.forward(self.actor, data.batch, lambda sequences: [reference(sequences).logprobs])
        return Targets(data.batch.loss_mask, ref_logprobs=logprobs)

    def loss(self, data: SupervisedBatch, sequences: Sequences, targets: Targets) -> Result:
        assert targets.ref_logprobs is not None
        logprobs = masked(self.actor(sequences).logprobs, targets.mask)
        by_token = logprobs - masked(targets.ref_logprobs, targets.mask)
        log_ratios, chosen_tokens = by_token.sum(-1), max(int(data.trained_tokens[0::2].sum()), 1)

        sft_loss = -logprobs[0::2].sum() / chosen_tokens
        loss = self._pair_losses(log_ratios, targets.mask.sum(-1)).sum() / data.pairs + self.sft_coef * sft_loss

        metrics = {"loss": loss, "sft_loss": sft_loss, "chosen_log_ratio": log_ratios[0::2].sum() / chosen_tokens}
        metrics |= pair_metrics(self.beta * log_ratios[0::2], self.beta * log_ratios[1::2], data.pairs)
        return Result([self.beta * by_token], loss, {name: value.detach() for name, value in metrics.items()})

    def _pair_losses(self, log_ratios: Tensor, lengths: Tensor) -> Tensor:
        if self.loss_type == "ipo":
            means = log_ratios / lengths.clamp(min=1)
            return ipo(means[0::2], means[1::2], self.beta)
        loss = robust_dpo if self.loss_type == "robust" else dpo
        return loss(log_ratios[0::2], log_ratios[1::2], self.beta, self.label_smoothing)
