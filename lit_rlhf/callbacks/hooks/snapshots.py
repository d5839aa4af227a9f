"""Copies of each rank's own shards of the weights and optimizer state, in memory or on disk."""

import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from lit_rlhf.callbacks.hooks.event_log import run_folder
from lit_rlhf.callbacks.hooks.snapshot_files import PARKED, SnapshotFiles
from lit_rlhf.errors import UsageError, require_choice, warn
from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.background import has_room_to_copy
from lit_rlhf.parallel.fsdp import changing_state, local
from lit_rlhf.room import free_disk, free_memory

USABLE_SHARE = 0.5  # of the free memory or disk; the run needs the rest


@dataclass
class Snapshot:
    step: int
    score: float = float("-inf")
    calm: int = 0  # readings since, none of which showed trouble
    unjudged: tuple[str, ...] = ()  # watched metrics that have had no reading since
    folder: str | None = None
    tensors: dict[str, Any] | None = None


class SnapshotStore:
    """Takes and restores snapshots in place. No tensor crosses ranks, and files are written in the background."""

    def __init__(self, owner: str, with_optimizer: bool, storage: str) -> None:
        require_choice("storage", storage, ("auto", "memory", "disk"))
        self.owner, self.with_optimizer, self.storage = owner, with_optimizer, storage
        self.seconds = 0.0  # that training waited for the last snapshot
        self.files = SnapshotFiles(owner)
        self.trainer: Any = None
        self._token = ""  # names this run's folder, which other runs may share a parent with
        self._spare: dict[str, Any] = {}

    def open(self, trainer: Any, count: int) -> None:
        """Find room for `count` snapshots, or refuse now rather than hours into the run."""
        self.trainer = trainer
        self._token = self._token or ranks.on_rank_zero(lambda: uuid.uuid4().hex[:8])
        self.files.root = run_folder(trainer).absolute() / "snapshots" / self._token
        parameters = list(trainer.lightning_module.parameters())
        if any(map(is_lazy, parameters)):
            raise UsageError(
                f"{self.owner} cannot copy a lazy layer that has no weights yet. Run one batch through it first."
            )
        # Shards fit only the layout that they were cut by.
        layout = {(p.device_mesh.shape, str(p.placements)) for p in parameters if isinstance(p, DTensor)}
        self.files.layout = zlib.crc32(str(sorted(layout)).encode())
        moments = 2 * sum(local(p.detach()).nbytes for p in parameters if p.requires_grad)  # as with Adam
        size = sum(tensor.nbytes for tensor in self._weights().values()) + moments * self.with_optimizer
        needs = {"memory": size * count * trainer.num_devices, "disk": size * count * ranks.world_size()}
        free = {"memory": free_memory(), "disk": free_disk(self.files.root)}
        places = [place for place in needs if self.storage in ("auto", place)]
        for place in places:
            if all(ranks.gather(lambda place=place: needs[place] <= USABLE_SHARE * free[place])):  # type: ignore[misc]
                self.on_disk = place == "disk"
                return
        sizes = " or ".join(f"{needs[p] / 2**30:.3g} GiB of {p} ({free[p] / 2**30:.3g} free)" for p in places)
        advice = (
            " Set weights_only: true to need a third." if self.with_optimizer else " Lower calm, or set best: null."
        )
        raise UsageError(f"{self.owner}'s {count} snapshots need {sizes}, over half of what is free.{advice}")

    def take(self, step: int) -> Snapshot:
        started, live = time.perf_counter(), self._live()
        snapshot = Snapshot(step)
        if self.on_disk:
            self.files.finish_all()  # so that the host holds one copy at most
            if has_room_to_copy(live.values(), self.trainer.num_devices):
                snapshot.folder = self.files.start_writing(step, self._copies(live), use_up=True)
            else:
                snapshot.folder = self.files.start_writing(step, live)
                self.files.finish(snapshot.folder)
        else:
            if not has_room_to_copy(live.values(), self.trainer.num_devices):
                self.files.finish_all()  # which frees the memory of those that were given up meanwhile
            snapshot.tensors = self._copies(live)
            self._spare = {}
        self.seconds = time.perf_counter() - started
        return snapshot

    @torch.no_grad()
    def restore(self, snapshot: Snapshot) -> None:
        saved = self._tensors(snapshot)
        was_mid_update = self._set_mid_update(True)
        self._set_weights(saved)
        for number, optimizer in enumerate(self.trainer.optimizers):
            optimizer.zero_grad()  # what has been accumulated belongs to the abandoned weights
            for prefix, state in _states(number, optimizer):
                _restore_state(state, {key: saved[prefix + key] for key in state if prefix + key in saved}, optimizer)
        self._set_mid_update(was_mid_update)

    @contextmanager
    def swapped_in(self, snapshot: Snapshot) -> Iterator[None]:
        """Inside, the module has the snapshot's weights. Its own wait where the snapshots lie."""
        saved, parked = self._tensors(snapshot), Snapshot(PARKED)
        if self.on_disk:
            parked.folder = self.files.start_writing(PARKED, self._weights())
            self.files.finish(parked.folder)
        else:
            parked.tensors = self._copies(self._weights())
        was_mid_update = self._set_mid_update(True)
        try:
            self._set_weights(saved)
            yield
        finally:
            self._set_weights(parked.tensors or self.files.load(parked.folder))
            self._set_mid_update(was_mid_update)
            self._spare |= parked.tensors or {}
            self.files.remove_unless_saved(parked.folder)

    def release(self, snapshot: Snapshot) -> None:
        """Give up a snapshot. The next one reuses its memory, unless a write still reads that."""
        if snapshot.tensors and not self.files.is_writing(snapshot.folder):
            self._spare = snapshot.tensors
        self.files.remove_unless_saved(snapshot.folder)

    def save(self, snapshots: list[Snapshot]) -> list[dict[str, Any]]:
        """Put these on disk for a checkpoint, which itself holds only rank 0's state. Returns what `recover` takes."""
        for snapshot in snapshots:
            if snapshot.folder is None and snapshot.tensors is not None:
                snapshot.folder = self.files.start_writing(snapshot.step, snapshot.tensors)
        folders = [snapshot.folder for snapshot in snapshots if snapshot.folder]
        self.files.keep_for_checkpoint(folders, self.trainer and self.trainer.strategy)
        return [vars(snapshot) | {"tensors": None} for snapshot in snapshots]

    def recover(self, descriptions: list[dict[str, Any]]) -> list[Snapshot]:
        """The snapshots that a checkpoint described, if every rank still has its files whole."""
        snapshots = [Snapshot(**description) for description in descriptions]
        for snapshot in snapshots:
            moved = self.files.root / Path(snapshot.folder or "").name
            snapshot.folder = str(moved) if moved.is_dir() else snapshot.folder
        if not all(ranks.gather(lambda: all(self.files.path(snapshot.folder).is_file() for snapshot in snapshots))):
            warn(f"{self.owner}'s snapshots are gone or from another layout of ranks; it trusts the resumed weights.")
            return []
        try:
            ranks.gather(lambda: list(map(self._check, snapshots)))
        except UsageError as error:
            warn(f"{error} It trusts the resumed weights.")
            return []
        return snapshots

    def state_dict(self) -> dict[str, Any]:
        return {"token": self._token, "saves": [list(folders) for folders in self.files.saves]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._token = state["token"]
        self.files.resume(state["saves"])

    def _set_mid_update(self, value: bool) -> bool:
        """So that an error saves no mix of two sets of weights. Returns what it was."""
        module = self.trainer.lightning_module
        before = getattr(module, "is_mid_update", False)
        if hasattr(module, "is_mid_update"):
            module.is_mid_update = value
        return before

    def _weights(self) -> dict[str, Tensor]:
        """Frozen ones too: they may be unfrozen later, or be a moving average of the others."""
        return {name: local(tensor) for name, tensor in changing_state(self.trainer.lightning_module).items()}

    @torch.no_grad()
    def _set_weights(self, saved: dict[str, Any]) -> None:
        for name, tensor in self._weights().items():
            if name in saved:
                tensor.copy_(saved[name])

    def _tensors(self, snapshot: Snapshot) -> dict[str, Any]:
        if snapshot.tensors is not None:
            return snapshot.tensors
        self.files.finish(snapshot.folder)
        ranks.gather(lambda: self._check(snapshot))  # no rank goes back unless all can
        return self.files.load(snapshot.folder)

    def _live(self) -> dict[str, Any]:
        live: dict[str, Any] = self._weights()
        for number, optimizer in enumerate(self.trainer.optimizers if self.with_optimizer else ()):
            for prefix, state in _states(number, optimizer):
                if not (isinstance(optimizer, torch.optim.Adam) and state.get("step") == 0):  # restored as zeros
                    live |= {prefix + key: local(value) for key, value in state.items()}
        return live

    def _copies(self, live: dict[str, Any]) -> dict[str, Any]:
        return {name: _copy(value, self._spare.get(name)) for name, value in live.items()}

    def _check(self, snapshot: Snapshot) -> None:
        self.files.check(snapshot.folder, self._weights())


def _states(number: int, optimizer: Any) -> list[tuple[str, dict[str, Any]]]:
    """Each parameter's optimizer state, with the prefix of its names in a snapshot."""
    optimizer = getattr(optimizer, "optim", optimizer)  # ZeroRedundancyOptimizer wraps this rank's own
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return [
        (f"optimizer.{number}.{at}.", optimizer.state[p]) for at, p in enumerate(parameters) if p in optimizer.state
    ]


def _restore_state(state: dict[str, Any], saved: dict[str, Any], optimizer: Any) -> None:
    """Where nothing was saved, the optimizer starts afresh: its moments point the way that went wrong."""
    if not saved and isinstance(optimizer, torch.optim.Adam | torch.optim.Adagrad):  # whose state must stay in place
        for tensor in state.values():
            tensor.zero_()
    elif not saved:
        state.clear()
    for key, value in saved.items():
        if isinstance(value, Tensor):
            local(state[key]).copy_(value)
        else:
            state[key] = deepcopy(value)


def _copy(value: Any, spare: Any) -> Any:
    if not isinstance(value, Tensor):
        return deepcopy(value)
    if isinstance(spare, Tensor) and (spare.shape, spare.dtype) == (value.shape, value.dtype):
        return spare.copy_(value)
    return value.to("cpu", copy=True)
