"""What SFT, the reward model and DPO share: one update an iteration, on a batch that the data gives as it is."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from lit_rlhf.errors import UsageError, require_between
from lit_rlhf.host import PolicyArgument
from lit_rlhf.models.layout import Sequences
from lit_rlhf.models.lora import Lora
from lit_rlhf.modules.base import BaseModule
from lit_rlhf.modules.networks import NetworkOptions
from lit_rlhf.supervised_batch import SupervisedBatch
from lit_rlhf.tasks import TASKS
from lit_rlhf.training.expert_load import EXPERT_METRICS
from lit_rlhf.training.optimizers import Optimization, Schedule
from lit_rlhf.training.runner import Result, Totals
from lit_rlhf.training.speed import SPEED_METRICS

LORA_LR_FACTOR = 10


@dataclass(frozen=True)
class Targets:
    """Columns [N] of the batch; or, as the runner hands them to a loss, a micro-batch's [rows, T].

    A task that needs other columns subclasses it.
    """

    mask: Tensor
    margin: Tensor | None = None
    ref_logprobs: Tensor | None = None


class SupervisedModule(BaseModule):
    """A task sets `task`, `usual_lr` and `loss_metrics`, and implements `loss`.

    Args:
        policy: A Hugging Face causal language model, by name or path. From Python, also one that is loaded.
        tokenizer: That of a policy which is loaded already.
        lr: The learning rate. By default 2e-5 for SFT, 1e-5 for a reward model and 1e-6 for DPO, or tenfold with LoRA.
        lr_schedule: constant, linear or cosine, over the run's iterations.
        lr_warmup_iterations: Iterations over which the learning rate rises from 0.
        final_lr_factor: The fraction of the learning rate at which a decaying schedule ends.
        adam_betas: AdamW's two decay rates.
        weight_decay: AdamW's weight decay.
        max_grad_norm: The gradient is clipped to this norm; null for no clipping.
        micro_batch_tokens: Tokens in one forward pass on one rank. By default, as many as fit. It changes memory, not
            the gradient.
        logit_chunk_tokens: Tokens whose logits are computed at one time. By default, as many as fit.
        gradient_checkpointing: Recompute activations in the backward pass, to save memory.
        compile: Run the transformer blocks through torch.compile. The first iteration then takes minutes longer.
        lora_rank: Train only LoRA adapters of this rank.
        lora_alpha: The adapters are scaled by lora_alpha / lora_rank. By default, twice the rank.
        lora_targets: The ends of the names of the layers to adapt. By default, all linear ones but head and routers.
        trust_remote_code: Whether to run code from the model's repository.
        train_vision_tower: In a run with images, also train the vision tower and its projector, or their adapters.
    """

    task: ClassVar[str]
    usual_lr: ClassVar[float]
    loss_metrics: ClassVar[tuple[str, ...]]  # that `loss` gives
    ruinous_lr: ClassVar[float] = 1e-3  # from which `check` warns, unless LoRA is on
    row_columns: ClassVar[Mapping[str, float | None]] = {}  # numbers to read from each row, with defaults if optional

    def __init__(
        self,
        policy: PolicyArgument,
        *,
        tokenizer: Any = None,
        lr: float | None = None,
        lr_schedule: str = "constant",
        lr_warmup_iterations: int = 0,
        final_lr_factor: float = 0.0,
        adam_betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        max_grad_norm: float | None = 1.0,
        micro_batch_tokens: int | None = None,
        logit_chunk_tokens: int | None = None,
        gradient_checkpointing: bool = False,
        compile: bool = False,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        lora_targets: list[str] | str | None = None,
        trust_remote_code: bool = False,
        train_vision_tower: bool = False,
    ) -> None:
        given = dict(locals())
        require_between(0, lr=lr)
        lora = Lora.choose(lora_rank, lora_alpha, lora_targets)
        lrs = {self.trained_role: self.usual_lr * (LORA_LR_FACTOR if lora else 1) if lr is None else lr}
        schedule = Schedule(lr_schedule, lr_warmup_iterations, final_lr_factor)
        super().__init__(
            policy,
            tokenizer,
            NetworkOptions(
                self.evaluates_with_reference,
                lora,
                gradient_checkpointing,
                compile,
                trust_remote_code,
                train_vision_tower,
            ),
            Optimization(lrs, schedule, adam_betas, weight_decay, max_grad_norm),
            micro_batch_tokens,
            logit_chunk_tokens,
        )
        self.keep_options(given)

    def targets(self, data: SupervisedBatch) -> Targets:
        """All that the loss needs and that has no gradient."""
        return Targets(data.batch.loss_mask)

    def loss(self, data: SupervisedBatch, sequences: Sequences, targets: Targets) -> Result:
        """A micro-batch's share of the loss and of each metric. The micro-batch may have no rows.

        Also return one output [rows, T], which `predict_step` sums over each row's tokens.
        """
        raise NotImplementedError

    def weight(self, data: SupervisedBatch) -> float:
        """What the loss is a mean over: by default, the batch's pairs or sequences."""
        return len(data) // data.batch.together

    def on_train_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if not isinstance(batch, SupervisedBatch):
            raise UsageError(
                f"{type(self).__name__} takes its batches from a {TASKS[self.task].data}, not a DataLoader."
            )

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = on_train_batch_start

    def training_step(self, data: SupervisedBatch, batch_idx: int) -> None:
        with self.one_iteration(data.seconds, data.tokens) as (watch, updates):
            with watch("evaluating"):
                targets = self.targets(data)
            with watch("updating"):
                updates.add(self.apply_gradient(self.trained_role, self._run(data, targets).metrics, section="train"))

    def validation_step(self, data: SupervisedBatch, batch_idx: int) -> None:
        self._held_out.update({name: value * self.weight(data) for name, value in self._evaluate(data).metrics.items()})
        self._held_out_weight += self.weight(data)

    def on_validation_epoch_start(self) -> None:
        self._held_out: Counter[str] = Counter()
        self._held_out_weight = 0.0

    def on_validation_epoch_end(self) -> None:
        self.log_held_out({f"val/{name}": total / self._held_out_weight for name, total in self._held_out.items()})

    def predict_step(self, data: SupervisedBatch, batch_idx: int) -> list[dict[str, Any]]:
        """On every rank, all of the batch: a pair's two rewards, or the log-prob of a demonstration."""
        values = data.batch.sums(self._evaluate(data).outputs[0]).tolist()
        if data.batch.together == 1:
            totals: Counter[str] = Counter()
            for origin, value in zip(data.origins, values, strict=True):
                totals[origin] += value
            return [{"origin": origin, "logprob": total} for origin, total in totals.items()]
        pairs = zip(data.origins[::2], values[::2], values[1::2], strict=True)
        return [{"origin": origin, "chosen": chosen, "rejected": rejected} for origin, chosen, rejected in pairs]

    @property
    def training_metrics(self) -> list[str]:
        """All that an iteration logs, beside the callbacks' own."""
        of_update = (f"train/{name}" for name in (*self.loss_metrics, "grad_norm", "lr"))
        return ["step", *of_update, "time/tokenising", *EXPERT_METRICS, *SPEED_METRICS]

    @property
    def validation_metrics(self) -> list[str]:
        return [f"val/{name}" for name in self.loss_metrics]

    @property
    def late_metrics(self) -> list[str]:
        """Those that the first iteration may lack. Callbacks take any other that it lacks for a mistake."""
        return self.validation_metrics if self.trainer.enable_validation else []

    @torch.inference_mode(False)  # FSDP2 cannot gather under it
    @torch.no_grad()
    def _evaluate(self, data: SupervisedBatch) -> Totals:
        return self._run(data, self.targets(data))

    def _run(self, data: SupervisedBatch, targets: Targets) -> Totals:
        if data.batch.together > 1 and not self.trained_network.packing.takes_padding:
            raise UsageError(f"{self.policy_source.name} takes one sequence at a time, so it cannot train on pairs.")
        return self.runner.forward_backward(
            self.trained_network, data.batch, range(len(data)), targets, partial(self.loss, data)
        )


def pair_metrics(chosen: Tensor, rejected: Tensor, pairs: int) -> dict[str, Tensor]:
    """From some pairs' rewards, their share of the means over all."""
    values = {
        "accuracy": ((chosen - rejected).sign() + 1) / 2,  # a tie, as at the start, is half right
        "margin": chosen - rejected,
        "chosen_reward": chosen,
        "rejected_reward": rejected,
    }
    return {name: value.detach().sum() / pairs for name, value in values.items()}


PAIR_METRICS = ("loss", "accuracy", "margin", "chosen_reward", "rejected_reward")
