"""Supervised fine-tuning."""

from lit_rlhf.algorithms.masked import masked
from lit_rlhf.models.layout import Sequences
from lit_rlhf.modules.supervised import SupervisedModule, Targets
from lit_rlhf.supervised_batch import SupervisedBatch
from lit_rlhf.training.runner import Result


class SFTModule(SupervisedModule):
    """Trains a causal language model on the assistant's turns, with the token that ends each."""

    task, usual_lr, loss_metrics = "sft", 2e-5, ("loss", "entropy")

    def loss(self, data: SupervisedBatch, sequences: Sequences, targets: Targets) -> Result:
        stats = self.actor(sequences)
        logprobs = masked(stats.logprobs, targets.mask)
        loss = -logprobs.sum() / self.weight(data)
        entropy = masked(stats.entropy.detach(), targets.mask).sum() / self.weight(data)
        return Result([logprobs], loss, {"loss": loss.detach(), "entropy": entropy})

    def weight(self, data: SupervisedBatch) -> float:
        return max(int(data.trained_tokens.sum()), 1)
