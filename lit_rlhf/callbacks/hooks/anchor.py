"""Earlier weights that a run is held to, where it has no reference or that lies too far back."""

from typing import Any

from lit_rlhf.callbacks.hooks.snapshots import Snapshot, SnapshotStore


class Anchor:
    """It takes no room on the device: the host swaps it in for one forward pass an iteration."""

    def __init__(self, owner: str) -> None:
        self.store = SnapshotStore(owner, with_optimizer=False, storage="auto")
        self.snapshot: Snapshot | None = None
        self._resumed: list[dict[str, Any]] = []

    def drop(self, trainer: Any, step: int) -> None:
        """At the live weights, which are those of `step`; or where it lay before a resume."""
        resumed = self._resumed
        self.lift(trainer)
        self.store.open(trainer, count=2)
        recovered = self.store.recover(resumed) if resumed else []
        snapshot = recovered[0] if recovered else self.store.take(step)
        self.store.files.finish(snapshot.folder)  # so that a full disk shows here, where Leash can do without
        self.snapshot = snapshot
        trainer.lightning_module.swap_in_anchor = lambda: self.store.swapped_in(snapshot)

    def lift(self, trainer: Any) -> None:
        self._resumed = []
        if self.snapshot is not None:
            self.store.release(self.snapshot)
            self.snapshot = trainer.lightning_module.swap_in_anchor = None

    def state_dict(self) -> dict[str, Any]:
        """Also writes the snapshot to disk, so every rank must call it, as Lightning does."""
        described = self.store.save([self.snapshot] if self.snapshot else [])
        return {"store": self.store.state_dict(), "snapshots": described}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.store.load_state_dict(state["store"])
        self._resumed = state["snapshots"]
