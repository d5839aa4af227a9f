"""Supervised fine-tuning."""

from lit_rlhf.algorithms.masked import masked
from lit_rlhf.models.layout import Sequences
from lit_rlhf.modules.supervised import SupervisedModule, Targets
from lit_rlhf.supervised_batch import SupervisedBatch
from lit_rlhf.training.runner import Result


class SFTModule(SupervisedModule):
    """Trains a causal language model on the assistant's turns, with the token that ends each.

    The loss is the mean cross-entropy over the batch's trained tokens: all of the assistant's turns, each with the
    token that closes it. The chat template needs no `{% generation %}` marks, since a turn is what it writes after its
    generation prompt.

    - Where a template rewrites earlier turns, as Qwen 3's drops their reasoning, each such turn becomes a sequence of
      its own, in the context that the model would have had. That costs more than one sequence for the conversation.
    - Reasoning that the template drops even from the last turn, as DeepSeek-R1's does, is put back.
    - If the template closes a turn with a token that the model's generation config does not stop at, the result's
      config gains it. If it closes with no special token, the model is taught EOS.
    """

    task, usual_lr, loss_metrics = "sft", 2e-5, ("loss", "entropy")

    def loss(self, data: SupervisedBatch, sequences: Sequences, targets: Targets) -> Result:
        stats = self.actor(sequences)
        logprobs = masked(stats.logprobs, targets.mask)
        loss = -logprobs.sum() / self.weight(data)
        entropy = masked(stats.entropy.detach(), targets.mask).sum() / self.weight(data)
        return Result([logprobs], loss, {"loss": loss.detach(), "entropy": entropy})

    def weight(self, data: SupervisedBatch) -> float:
        return max(int(data.trained_tokens.sum()), 1)
