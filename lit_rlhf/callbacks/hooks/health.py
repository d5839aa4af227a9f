"""Which snapshot is known to be healthy. Trouble is seen late, so a new one is at first a candidate."""

from collections.abc import Callable, Collection
from typing import Any

from lit_rlhf.callbacks.hooks.snapshots import Snapshot, SnapshotStore
from lit_rlhf.conditions import Condition, Reading
from lit_rlhf.errors import require_positive


def sees_harm(conditions: Collection[Condition]) -> bool:
    """Whether any is breached, even if its patience or cool-down keeps it from firing; or has seen a NaN."""
    return any((condition.breaches and condition.means_harm) or not condition.is_finite for condition in conditions)


def awaited_metrics(conditions: Collection[Condition], step: int, logged: Collection[str]) -> set[str]:
    """The metrics, such as a validation score, that could show harm in this step's weights and have not yet."""
    expected = [c for c in conditions if c.means_harm and (c.history or not c.optional or c.metric in logged)]
    return {c.metric for c in expected if not c.history or c.history[-1]["step"] < step}


class HealthySnapshots:
    """One healthy snapshot, at first the starting weights, and the later ones that may replace it."""

    healthy: Snapshot

    def __init__(self, store: SnapshotStore, calm: int) -> None:
        require_positive(calm=calm)
        self.store, self.calm = store, calm
        self.candidates: list[Snapshot] = []
        self._resumed: list[dict[str, Any]] = []
        self._restored_at = 0

    def open(self, trainer: Any, count: int) -> None:
        self.store.open(trainer, count)
        recovered = self.store.recover(self._resumed) if self._resumed else []
        self.healthy, *self.candidates = recovered or [self.store.take(trainer.global_step)]
        self._resumed = []

    @property
    def newest(self) -> Snapshot:
        return self.candidates[-1] if self.candidates else self.healthy

    def propose(self, step: int, awaited: Collection[str], score: float = float("-inf")) -> None:
        """Take a snapshot. It is healthy after `calm` readings, among them one of each metric in `awaited`."""
        snapshot = self.store.take(step)
        snapshot.score, snapshot.unjudged = score, tuple(awaited)
        self.candidates.append(snapshot)

    def review(
        self, reading: Reading, conditions: Collection[Condition], is_worth_keeping: Callable[[Snapshot], bool] = bool
    ) -> None:
        """Count a reading, which the conditions have just judged, for or against the candidates."""
        if sees_harm(conditions):
            self.drop_after(self.healthy.step)
        if not any(condition.metric in reading.values for condition in conditions):
            return
        for snapshot in self.candidates:
            snapshot.calm += reading.step > snapshot.step
            snapshot.unjudged = tuple(name for name in snapshot.unjudged if name not in reading.values)
        while self.candidates and self.candidates[0].calm >= self.calm and not self.candidates[0].unjudged:
            if is_worth_keeping(self.candidates[0]):
                self.promote()
            else:
                self.store.release(self.candidates.pop(0))

    def promote(self) -> None:
        self.store.release(self.healthy)
        self.healthy = self.candidates.pop(0)

    def drop_after(self, step: int) -> None:
        """Give up the snapshots later than `step`. If that takes the healthy one, the live weights replace it."""
        while self.candidates and self.candidates[-1].step > step:
            self.store.release(self.candidates.pop())
        if self.healthy.step > step:
            self.store.release(self.healthy)
            self.healthy = self.store.take(step)

    def restore(self, trainer: Any) -> None:
        """Go back to the healthy snapshot, and tell each callback, and the DataModule, that has `on_rollback`."""
        step, self._restored_at = self.healthy.step, trainer.global_step
        self.store.restore(self.healthy)
        for listener in (*trainer.callbacks, trainer.datamodule):
            if hasattr(listener, "on_rollback"):
                listener.on_rollback(trainer, trainer.lightning_module, step)

    def keep_restored(self, trainer: Any) -> None:
        """After a stop: `min_epochs` may have made the trainer go on past it."""
        if trainer.global_step > self._restored_at:
            self.store.restore(self.healthy)

    def close(self) -> None:
        """Remove the files that no checkpoint needs. A checkpoint may still follow, so memory stays."""
        for snapshot in self._all():
            self.store.release(snapshot)

    def state_dict(self) -> dict[str, Any]:
        """Also writes the snapshots to disk, so every rank must call it, as Lightning does."""
        described = self.store.save(self._all()) if self._all() else self._resumed  # not opened under warn_only
        return {"store": self.store.state_dict(), "snapshots": described}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.store.load_state_dict(state["store"])
        self._resumed = state["snapshots"]

    def _all(self) -> list[Snapshot]:
        return [self.healthy, *self.candidates] if hasattr(self, "healthy") else []
