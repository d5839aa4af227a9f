"""Finds out what `configure_optimizers` gave, which a subclass may have overridden, and steps its schedulers."""

import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lit_rlhf.errors import UsageError, warn
from lit_rlhf.parallel.dims import active_dims


def optimizers_of(network: nn.Module, name: str, trainer: Trainer) -> list[Optimizer]:
    """Several may share a network, as Muon and AdamW do, and one may hold several networks."""
    own = set(network.parameters())
    holds = [any(own.intersection(group["params"]) for group in each.param_groups) for each in trainer.optimizers]
    if (dims := active_dims()).pipeline_size > 1:  # all stages step the same ones, even one that has no weight in them
        holds = dims.sum_over_stages(torch.tensor(holds, dtype=torch.int32)).tolist()
    if not (found := [each for each, is_held in zip(trainer.optimizers, holds, strict=True) if is_held]):
        raise UsageError(f"configure_optimizers gave no optimizer for the weights of self.{name}.")
    return found


def has_scheduler(optimizer: Optimizer, trainer: Trainer) -> bool:
    return any(config.scheduler.optimizer is optimizer for config in trainer.lr_scheduler_configs)


def step_schedulers(trainer: Trainer) -> None:
    """After an iteration, which is their step. Under manual optimization, Lightning leaves this to the module."""
    for config in trainer.lr_scheduler_configs:
        if isinstance(config.scheduler, ReduceLROnPlateau):
            warn("Lightning drops the monitor of ReduceLROnPlateau here, so step it yourself, through lr_schedulers().")
            continue
        if config.interval == "step":
            is_due = trainer.global_step % config.frequency == 0
        else:
            is_due = trainer.is_last_batch and (trainer.current_epoch + 1) % config.frequency == 0
        if is_due:
            trainer.lightning_module.lr_scheduler_step(config.scheduler, None)
