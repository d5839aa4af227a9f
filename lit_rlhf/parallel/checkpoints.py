"""The checkpoint: a folder with the tensors in torch's distributed format, and all else in `trainer.pt`."""

import io
import logging
import pickle
import shutil
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.strategies import Strategy
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint import FileSystemWriter
from torch.optim import Optimizer

from lit_rlhf.errors import UsageError, first_line, warn
from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.background import Write, has_room_to_copy, start_write, wait_for_writes
from lit_rlhf.parallel.fsdp import changing_state
from lit_rlhf.parallel.optimizer_state import group_settings, load_state, named_state
from lit_rlhf.parallel.storage import Draft, explained, load_tensors, write_tensors
from lit_rlhf.parallel.untrusted import INDEX_FILE, TensorReader, require_intact

log = logging.getLogger("lit_rlhf")

FORMAT_VERSION = 1
STATE_FILE = "trainer.pt"


def read_trainer_state(folder: Path) -> dict[str, Any]:
    """All of a checkpoint but its weights and optimizer moments."""
    if not folder.exists():
        raise UsageError(f"The checkpoint {folder} does not exist.")
    if not (folder / STATE_FILE).is_file():
        inside = max(folder.glob("checkpoints/step_*"), default=None)
        advice = f" Did you mean {inside}?" if inside else _way_back(folder)
        raise UsageError(f"{folder} is not a whole checkpoint: it has no {STATE_FILE}.{advice}")
    state = read_state_file(folder / STATE_FILE)
    if state.get("format_version") != FORMAT_VERSION:
        raise UsageError(
            f"{folder} has format version {state.get('format_version')}; this lit-rlhf reads {FORMAT_VERSION}."
        )
    _require_same_index(folder, state.get("index_checksum"))
    return state


def read_state_file(file: Path) -> dict[str, Any]:
    try:
        require_intact(file)
        return dict(torch.load(file, map_location="cpu", weights_only=True))
    except pickle.UnpicklingError as error:
        raise UsageError(f"{file} holds more than tensors and plain values, and so is not loaded.") from error
    except (OSError, RuntimeError, EOFError, LookupError, ValueError, TypeError) as error:
        raise UsageError(f"The checkpoint {file} is damaged: {first_line(error)}.{_way_back(file.parent)}") from error


def _require_same_index(folder: Path, checksum: int | None) -> None:
    """A checkpoint may lack the checksum, which came later than the format."""
    if checksum is not None and not ((folder / INDEX_FILE).is_file() and _index_checksum(folder) == checksum):
        raise UsageError(
            f"The checkpoint {folder} has a damaged index: it is missing, or differs from its checksum."
            f"{_way_back(folder)}"
        )


def _index_checksum(folder: Path) -> int:
    return zlib.crc32((folder / INDEX_FILE).read_bytes())


def _way_back(damaged: Path) -> str:
    if not damaged.name.startswith("step_"):
        return ""
    older = [state.parent for state in damaged.parent.glob(f"step_*/{STATE_FILE}") if state.parent.name < damaged.name]
    return f" Move {damaged.name} away, and --ckpt_path last resumes from {max(older).name}." if older else ""


@dataclass(frozen=True)
class InBackground:
    """As `storage_options`, lets a save return once the tensors are on the host, if that has the room."""

    then: Callable[[], None]  # runs on rank 0 as soon as the checkpoint is whole, and must make no collective


class _CheckpointWriter(FileSystemWriter):
    """torch calls `write_data` on every rank and then `finish` on rank 0, and raises a failure in either on all."""

    def __init__(self, draft: Draft, state: dict[str, Any], snapshots: Iterable[Write]) -> None:
        super().__init__(draft.path)
        self.draft, self.state, self.snapshots = draft, state, snapshots
        self.then: Callable[[], None] = lambda: None

    def write(self, tensors: Mapping[str, Tensor], group: ProcessGroup | None = None) -> None:
        with self.draft.removed_on_failure():
            write_tensors(tensors, self, group)

    def write_data(self, *args: Any, **kwargs: Any) -> Any:
        written = super().write_data(*args, **kwargs)
        for snapshot in self.snapshots:
            snapshot.result()
        return written

    def finish(self, *args: Any, **kwargs: Any) -> None:
        super().finish(*args, **kwargs)
        with explained(f"Cannot write {self.draft.folder}"):
            state = self.state | {"index_checksum": _index_checksum(self.draft.path)}
            # Straight to a full disk, torch would raise an error that does not say so.
            (self.draft.path / STATE_FILE).write_bytes(_serialized(state).getbuffer())
            self.draft.commit()
            self.then()


class FolderCheckpoints(Strategy):
    """Gives a strategy this format, so that a run can resume under another."""

    _writing_group: ProcessGroup | None = None  # of all ranks, for the writing threads alone
    _saving: Write | None = None  # until all ranks know that it is whole
    _snapshots: tuple[Write, ...] = ()  # that the next checkpoint names

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        return changing_state(self.lightning_module)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Tensor]:
        """The moments, by parameter name. Rates and decays come from the config, so a new one takes effect."""
        assert self.lightning_module is not None
        return named_state(self.lightning_module, optimizer)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        self.finish_saving()
        tensors = checkpoint.pop("state_dict")
        moments = {name: value for each in checkpoint.pop("optimizer_states", []) for name, value in each.items()}
        tensors |= {name: value for name, value in moments.items() if isinstance(value, Tensor)}
        numbers = {name: value for name, value in moments.items() if name not in tensors}
        # Each stage of a pipeline has its own.
        checkpoint["optimizer_numbers"] = {name: value for own in ranks.collect(numbers) for name, value in own.items()}
        checkpoint["scheduled_groups"] = [
            group_settings(each.scheduler.optimizer) for each in self.lr_scheduler_configs
        ]
        state = _frozen(checkpoint | {"format_version": FORMAT_VERSION}) if self.is_global_zero else {}
        draft, snapshots, self._snapshots = Draft(Path(self.broadcast(filepath))), self._snapshots, ()
        writer = _CheckpointWriter(draft, state, snapshots)
        if isinstance(storage_options, InBackground):
            writer.then = storage_options.then
            assert self.lightning_module is not None
            if has_room_to_copy(tensors.values(), self.lightning_module.trainer.num_devices):
                self._start_saving(tensors, writer)
                return
        torch.cuda.empty_cache()  # NCCL makes new buffers for the first gather, outside torch's allocator
        draft.begin()
        writer.write(tensors)

    def _start_saving(self, tensors: Mapping[str, Tensor], writer: _CheckpointWriter) -> None:
        copies = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
        writer.per_thread_copy_ahead = 0  # or the new thread would open a stream on the first GPU
        writer.draft.begin()  # a collective, so no thread starts unless every rank has its copy
        self._saving = start_write(lambda: writer.write(copies, self._writing_group), copies.values())

    def save_after(self, writes: Iterable[Write]) -> None:
        """The next checkpoint is whole only after these are. The last one is whole when this returns."""
        self.finish_saving()
        self._snapshots += tuple(writes)

    def finish_saving(self, wait: bool = True) -> None:
        """Raise on all ranks if the write in the background has failed. Every rank must call this."""
        if self._saving is not None and (wait or all(ranks.gather(self._saving.done))):
            ranks.gather(self._saving.result)
            self._saving = None

    def on_exception(self, exception: BaseException) -> None:
        """The writing threads need nothing of the training threads, wherever an error has left those."""
        saving, self._saving, self._snapshots = self._saving, None, ()
        if saving is not None and not saving.done() and self.is_global_zero:
            log.warning("Finishing the checkpoint that is being written.")
        wait_for_writes()
        if saving is not None and (failure := saving.exception()) and str(failure) not in str(exception):
            warn(f"The last checkpoint was not saved: {first_line(failure)}")

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        self.finish_saving()
        folder = Path(checkpoint_path)
        state = read_trainer_state(folder)
        try:
            TensorReader(folder).verify()
        except UsageError as error:
            raise UsageError(f"{error}.{_way_back(folder)}") from error
        # The tensors load later, straight into the live ones.
        return state | {"folder": folder, "optimizer_states": []}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        load_tensors(self.lightning_module_state_dict(), checkpoint["folder"])

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert self.lightning_module is not None
        for optimizer in self.optimizers:
            load_state(self.lightning_module, optimizer, checkpoint["folder"], checkpoint.get("optimizer_numbers", {}))
        for config, saved in zip(self.lr_scheduler_configs, checkpoint.get("scheduled_groups", ()), strict=False):
            for group, settings in zip(config.scheduler.optimizer.param_groups, saved, strict=False):
                group.update(settings)

    def remove_checkpoint(self, filepath: str | Path) -> None:
        if self.is_global_zero:
            # This file first, so that a removal cut short leaves nothing that looks whole.
            (Path(filepath) / STATE_FILE).unlink(missing_ok=True)
            shutil.rmtree(filepath, ignore_errors=True)


def _frozen(state: dict[str, Any]) -> dict[str, Any]:
    """A copy on the host that later iterations cannot change. `deepcopy` refuses some tensors that can be saved."""
    return torch.load(_serialized(state), map_location="cpu", weights_only=False)


def _serialized(state: dict[str, Any]) -> io.BytesIO:
    torch.save(state, buffer := io.BytesIO())
    buffer.seek(0)
    return buffer
