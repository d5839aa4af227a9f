"""A host's metrics, as every rank agrees on them."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from lit_rlhf.errors import UsageError, suggest, warn
from lit_rlhf.logged import FreshMetrics
from lit_rlhf.parallel import ranks
from lit_rlhf.protocols import ListsLateMetrics

READINGS_BEFORE_WARNING = 100


class MetricReader:
    """Reads some metrics for one callback, and notices a required one that never comes."""

    def __init__(self, owner: str, names: Collection[str], required: Collection[str]) -> None:
        self.owner, self.names, self.awaited = owner, sorted(set(names)), set(required)
        self.fresh = FreshMetrics()
        self.seen: set[str] = set()
        self.offered: set[str] = set()
        self.batches = self.epochs = self.validations = 0

    def read(self, trainer: Any) -> dict[str, float]:
        """The new values, each averaged over the ranks that logged one. Every rank must call this."""
        if not self.names:
            return {}
        logged = trainer.callback_metrics
        values = self._over_ranks(self.fresh.read(logged, self.names), trainer.strategy.root_device)
        self.seen |= values.keys()
        self.awaited -= values.keys()
        if self.awaited:
            self.offered |= logged.keys()
        return values

    def after_batch(self, trainer: Any) -> None:
        """Raise once every hook that might log an awaited metric has had its turn."""
        self.batches += 1
        if not self.awaited:
            return
        if isinstance(trainer.lightning_module, ListsLateMetrics):
            late = set(trainer.lightning_module.late_metrics)
            self.offered |= late
            self.require(self.awaited - late)
        elif self.epochs and (self.validations or not trainer.enable_validation):
            self.require(self.awaited)
        elif self.batches == READINGS_BEFORE_WARNING:
            warn(self._complaint(min(self.awaited), "has not been logged yet"))

    def after_training(self, trainer: Any) -> None:
        if not self.awaited or not self.batches:
            return
        # A run that ended before a metric was due has done nothing wrong.
        could_be_due = trainer.enable_validation and not self.validations
        if could_be_due or isinstance(trainer.lightning_module, ListsLateMetrics):
            warn(self._complaint(min(self.awaited), "was not logged"))
        else:
            self.require(self.awaited)

    def require(self, missing: Collection[str]) -> None:
        if missing:
            raise UsageError(self._complaint(min(missing), "is never logged"))

    def _complaint(self, name: str, state: str) -> str:
        hint = suggest(name, self.offered) or f" Logged so far: {', '.join(sorted(self.offered)) or 'nothing'}."
        return f"{self.owner} watches {name!r}, which {state}.{hint}"

    def _over_ranks(self, values: Mapping[str, float], device: torch.device) -> dict[str, float]:
        if ranks.world_size() == 1:
            return dict(values)
        local = [[values.get(name, 0.0), float(name in values)] for name in self.names]
        totals = ranks.sum_over_ranks(torch.tensor(local, dtype=torch.float64, device=device)).tolist()
        return {name: total / count for name, (total, count) in zip(self.names, totals, strict=True) if count}


def run_progress(trainer: Any, batch_idx: int) -> float | None:
    """The share of the run that precedes this batch, or `None` if the run has no set length."""
    shares = []
    if trainer.max_steps > 0:
        shares.append(trainer.global_step / trainer.max_steps)
    batches, epochs = trainer.num_training_batches, trainer.max_epochs or -1
    if epochs > 0 and batches != float("inf"):
        shares.append((trainer.current_epoch * batches + batch_idx) / (epochs * batches))
    return max(shares, default=None)
