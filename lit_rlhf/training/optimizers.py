"""AdamW and its learning-rate schedule."""

import math
from dataclasses import dataclass

import torch
from torch import nn
from torch.optim import AdamW, Optimizer

from lit_rlhf.errors import UsageError, require_between, require_choice, require_positive, warn_idle
from lit_rlhf.parallel.fsdp import by_layout

SCHEDULES = ("constant", "linear", "cosine")


@dataclass(frozen=True)
class Schedule:
    """A factor on the learning rate. It depends on the iteration alone, so a resume has nothing to restore."""

    shape: str = "constant"
    warmup_iterations: int = 0
    final_factor: float = 0.0

    def __post_init__(self) -> None:
        require_choice("lr_schedule", self.shape, SCHEDULES)
        require_between(0, lr_warmup_iterations=self.warmup_iterations)
        require_between(0, 1, final_lr_factor=self.final_factor)
        if self.shape == "constant":
            warn_idle("while lr_schedule is constant", final_lr_factor=self.final_factor or None)

    def factor(self, done: int, total: float) -> float:
        """For the iteration that follows `done` of `total`."""
        if self.shape != "constant" and not math.isfinite(total):
            raise UsageError(f"lr_schedule {self.shape} needs trainer.max_steps or trainer.max_epochs.")
        if done < self.warmup_iterations:
            return (done + 1) / (self.warmup_iterations + 1)
        if self.shape == "constant":
            return 1.0
        progress = min((done - self.warmup_iterations) / max(total - self.warmup_iterations, 1), 1.0)
        remaining = 1 - progress if self.shape == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return self.final_factor + (1 - self.final_factor) * remaining


@dataclass(frozen=True)
class Optimization:
    lrs: dict[str, float]  # the peak rate of each trained network
    schedule: Schedule
    betas: tuple[float, float]
    weight_decay: float
    max_norm: float | None

    def __post_init__(self) -> None:
        require_between(0, **{f"{network}_lr": lr for network, lr in self.lrs.items()}, weight_decay=self.weight_decay)
        for beta in self.betas:
            require_between(0, 1 - 1e-9, adam_betas=beta)
        require_positive(max_grad_norm=self.max_norm)


class ScheduledRate:
    """Sets the rate of an optimizer that the module built. A group whose rate a subclass changed keeps its share."""

    def __init__(self, peak: float) -> None:
        self.peak, self._shares = peak, list[float]()

    def note_groups(self, optimizer: Optimizer, *_: object) -> None:
        new = optimizer.param_groups[len(self._shares) :]
        self._shares += [group["lr"] / self.peak if self.peak else 1.0 for group in new]

    def set(self, optimizer: Optimizer, rate: float) -> None:
        self.note_groups(optimizer)
        for group, share in zip(optimizer.param_groups, self._shares, strict=False):
            group["lr"] = rate * share


def scheduled_rate(optimizer: Optimizer) -> ScheduledRate | None:
    return vars(optimizer).get("scheduled_rate")


def adamw(model: nn.Module, lr: float, betas: tuple[float, float], weight_decay: float) -> AdamW:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = by_layout(trained) or [[]]  # a stage of a pipeline may have nothing to train
    optimizer = AdamW(
        [{"params": group} for group in groups], lr=lr, betas=betas, weight_decay=weight_decay, fused=True
    )
    # Made now, not at the first step, so that a save or a load before it finds the state whole.
    for parameter in trained:
        optimizer.state[parameter] = {
            "step": torch.zeros((), device=parameter.device),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
    vars(optimizer)["scheduled_rate"] = rate = ScheduledRate(lr)
    optimizer.register_load_state_dict_pre_hook(rate.note_groups)  # a plain Trainer's resume overwrites the rates
    return optimizer
