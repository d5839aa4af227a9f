"""Snapshots on disk: a folder for each, with a file for each rank."""

import os
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from lit_rlhf.errors import UsageError, first_line
from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.background import SavesInBackground, Write, start_write, wait_for_writes

CHECKPOINTS_SERVED = 2
PARKED = -1  # in place of a step, for the live weights while others are swapped in


class SnapshotFiles:
    """Every rank must make the same calls, except of those methods that only read."""

    def __init__(self, owner: str) -> None:
        self.owner = owner
        self.root = Path()  # until the store opens, so that nothing is removed
        self.layout = 0
        self.saves: list[list[str]] = []  # the folders that each recent checkpoint refers to
        self._writes: dict[str, Write] = {}  # by folder, until all ranks know that it is whole

    def resume(self, saves: list[list[str]]) -> None:
        wait_for_writes()  # of a run that an error ended in this process
        self.saves, self._writes = saves, {}

    def path(self, folder: str | None) -> Path:
        return Path(folder or "") / f"rank_{ranks.rank()}_of_{ranks.world_size()}_{self.layout:x}.pt"

    def start_writing(self, step: int, tensors: dict[str, Any], use_up: bool = False) -> str:
        """Returns the folder. The tensors must stay as they are until it is finished. `use_up` frees them then."""
        folder = str(self.root / f"step_{step:06d}")
        file = self.path(folder)
        draft = file.with_suffix(".partial")

        def begin() -> None:
            with self._explained(file):
                file.parent.mkdir(parents=True, exist_ok=True)

        def write() -> None:
            with self._explained(file):
                try:
                    torch.save(tensors, draft)
                    if step != PARKED:  # it must outlast a loss of power, as the checkpoint that names it does
                        with draft.open("rb+") as written:
                            os.fsync(written)
                    draft.replace(file)
                finally:
                    draft.unlink(missing_ok=True)  # the disk may be full of it

        self.finish(folder)
        ranks.gather(begin)
        self._writes[folder] = start_write(write, tensors.values() if use_up else ())
        return folder

    def is_writing(self, folder: str | None) -> bool:
        return folder in self._writes and not self._writes[folder].done()

    def finish(self, folder: str | None) -> None:
        """Wait until every rank has written it. If one could not, all raise, and no checkpoint can name it."""
        if folder in self._writes:
            ranks.gather(self._writes[folder].result)
            del self._writes[folder]

    def finish_all(self) -> None:
        for folder in list(self._writes):
            self.finish(folder)

    def keep_for_checkpoint(self, folders: list[str], strategy: object) -> None:
        """The checkpoint that is being made names these, so it must not be whole before they are."""
        if isinstance(strategy, SavesInBackground):
            strategy.save_after(self._writes[folder] for folder in folders if folder in self._writes)
        else:
            for folder in folders:
                self.finish(folder)
        self.saves.append(folders)
        outdated, self.saves = self.saves[:-CHECKPOINTS_SERVED], self.saves[-CHECKPOINTS_SERVED:]
        for folder in sorted({folder for saved in outdated for folder in saved}):
            self.remove_unless_saved(folder)

    def remove_unless_saved(self, folder: str | None) -> None:
        if folder and Path(folder).parent == self.root and not any(folder in saved for saved in self.saves):
            self.finish(folder)
            with suppress(OSError):
                self.path(folder).unlink(missing_ok=True)
                Path(folder).rmdir()  # works for the last rank

    def load(self, folder: str | None) -> dict[str, Any]:
        return torch.load(self.path(folder), map_location="cpu", weights_only=True, mmap=True)

    def check(self, folder: str | None, names: Collection[str]) -> None:
        """Raise unless this rank's file is whole. torch writes checksums, but does not look at them."""
        file = self.path(folder)
        try:
            with zipfile.ZipFile(file) as archive:
                if torch.serialization.get_crc32_options() and archive.testzip():
                    raise ValueError("its checksum is wrong")
            if self.load(folder).keys().isdisjoint(names):
                raise ValueError("it holds none of this model's weights")
        except Exception as error:  # damage can fail in any layer of the format
            raise UsageError(
                f"{self.owner} cannot read its snapshot {file}: {first_line(error).rstrip('.')}."
            ) from error

    @contextmanager
    def _explained(self, file: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:
            raise UsageError(f"{self.owner} cannot write {file}: {first_line(error)}") from error
