"""Folders that are whole or absent, and named tensors in them that any number of ranks can load."""

import os
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from torch import Tensor
from torch.distributed import ProcessGroup

from lit_rlhf.errors import UsageError, first_line
from lit_rlhf.parallel.ranks import on_rank_zero, rank, world_size
from lit_rlhf.parallel.untrusted import TensorReader


def write_tensors(
    tensors: Mapping[str, Tensor], writer: dcp.FileSystemWriter, group: ProcessGroup | None = None
) -> None:
    with explained(f"Cannot write {writer.path}"):
        dcp.save(dict(tensors), storage_writer=writer, process_group=group, no_dist=world_size() == 1)


def load_tensors(tensors: Mapping[str, Tensor], folder: Path) -> None:
    """Fill `tensors` in place."""
    with explained(f"{folder} is damaged or belongs to another model"):
        dcp.load(dict(tensors), storage_reader=TensorReader(folder), no_dist=world_size() == 1)


def read_tensors(folder: Path, prefix: str) -> dict[str, Tensor]:
    """Those whose names begin with `prefix`, whole, under the rest of their names."""
    entries = TensorReader(folder).entries()
    tensors = {
        name: torch.empty(entry.size, dtype=entry.properties.dtype)
        for name, entry in entries.items()
        if name.startswith(prefix)
    }
    load_tensors(tensors, folder)
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}


class Draft:
    """A hidden folder that takes the name of `folder` when it is whole."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder.with_name(f".{folder.name}.partial")

    def begin(self) -> None:
        """Every rank must call this."""

        def make_empty() -> None:
            shutil.rmtree(self.path, ignore_errors=True)
            self.path.mkdir(parents=True)

        write_on_rank_zero(make_empty, self.folder)

    def commit(self) -> None:
        """For rank 0, once every rank has finished with it."""
        replaced = self.folder.with_name(f".{self.folder.name}.old")
        for path in (*self.path.iterdir(), self.path):
            _flush(path)
        if self.folder.exists():
            shutil.rmtree(replaced, ignore_errors=True)
            self.folder.rename(replaced)
        self.path.rename(self.folder)
        _flush(self.folder.parent)
        shutil.rmtree(replaced, ignore_errors=True)

    @contextmanager
    def removed_on_failure(self) -> Iterator[None]:
        try:
            yield
        except UsageError:
            if rank() == 0:
                shutil.rmtree(self.path, ignore_errors=True)  # the disk may be full of it
            raise


@contextmanager
def whole_folder(folder: Path) -> Iterator[Path]:
    """Yield a draft folder that takes `folder`'s name only when every rank has finished with it."""
    draft = Draft(folder)
    draft.begin()
    with draft.removed_on_failure():
        yield draft.path
        write_on_rank_zero(draft.commit, folder)


def write_on_rank_zero(write: Callable[[], object], path: Path) -> None:
    """Let rank 0 write to `path`. If it cannot, every rank raises."""

    def attempt() -> None:
        with explained(f"Cannot write {path}"):
            write()

    on_rank_zero(attempt)


@contextmanager
def explained(problem: str) -> Iterator[None]:
    # For good, since `catch_warnings` in a writing thread would undo the filters of the training thread.
    warnings.filterwarnings("ignore", message="torch.distributed is disabled")
    try:
        yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        if isinstance(cause, KeyboardInterrupt | SystemExit | UsageError):
            raise cause from None
        raise UsageError(f"{problem}: {_reason(cause)}") from cause
    except (OSError, SafetensorError) as error:
        raise UsageError(f"{problem}: {_reason(error)}") from error


def _reason(error: BaseException) -> str:
    """`torch.save` hides the system's error behind one of its own, about a position in the file."""
    if isinstance(error.__context__, OSError):
        return first_line(error.__context__)
    return "the disk is probably full" if "unexpected pos" in str(error) else first_line(error)


def _flush(path: Path) -> None:
    """So that a node that loses power cannot leave the name without the data."""
    with suppress(PermissionError):  # Windows opens no folder
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError:
            if path.is_file():  # some file systems sync no folder
                raise
        finally:
            os.close(descriptor)
