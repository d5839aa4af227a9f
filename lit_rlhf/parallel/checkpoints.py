"""The checkpoint: a folder with the tensors in torch's distributed format, and all else in `trainer.pt`."""

import io
import pickle
import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.strategies import Strategy
from torch import Tensor
from torch.optim import Optimizer

from lit_rlhf.errors import UsageError, first_line
from lit_rlhf.parallel.fsdp import changing_state
from lit_rlhf.parallel.storage import load_tensors, save_tensors, whole_folder, write_on_rank_zero
from lit_rlhf.parallel.untrusted import INDEX_FILE, TensorReader, require_intact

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


class FolderCheckpoints(Strategy):
    """Gives a strategy this format, so that a run can resume under another."""

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        return changing_state(self.lightning_module)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Tensor]:
        """The moments, by parameter name. Rates and decays come from the config, so a new one takes effect."""
        assert self.lightning_module is not None
        return {
            f"optimizer.{name}.{key}": value
            for name, parameter in self.lightning_module.named_parameters()
            for key, value in optimizer.state.get(parameter, {}).items()
        }

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        tensors = checkpoint.pop("state_dict")
        for moments in checkpoint.pop("optimizer_states", []):
            tensors |= moments
        state, folder = checkpoint | {"format_version": FORMAT_VERSION}, Path(self.broadcast(filepath))
        with whole_folder(folder) as draft:
            save_tensors(tensors, draft)
            write_on_rank_zero(lambda: _write_state(state, draft), folder)

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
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
        for optimizer in self.optimizers:
            load_tensors(self.optimizer_state(optimizer), checkpoint["folder"])

    def remove_checkpoint(self, filepath: str | Path) -> None:
        if self.is_global_zero:
            # This file first, so that a removal cut short leaves nothing that looks whole.
            (Path(filepath) / STATE_FILE).unlink(missing_ok=True)
            shutil.rmtree(filepath, ignore_errors=True)


def _write_state(state: dict[str, Any], folder: Path) -> None:
    serialized = io.BytesIO()  # straight to a full disk, torch would raise an error that does not say so
    torch.save(state | {"index_checksum": _index_checksum(folder)}, serialized)
    (folder / STATE_FILE).write_bytes(serialized.getbuffer())
