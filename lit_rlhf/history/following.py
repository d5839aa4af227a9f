"""Follows a log that grows, is written anew, is rotated, or is not there yet."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lit_rlhf.errors import UsageError
from lit_rlhf.events import EVENTS_FILE
from lit_rlhf.history.reading import METRICS_FILE, History, NoRowsError
from lit_rlhf.history.run import Run, read_runs
from lit_rlhf.history.status import STATUS_FILE, Status
from lit_rlhf.logs.folders import find_files
from lit_rlhf.logs.log import ReadOptions
from lit_rlhf.logs.records import Metrics


class Follower:
    """It reads the whole log anew when that has changed, as a state file has no end to go on from."""

    def __init__(self, path: Path, options: ReadOptions, name: str | None = None) -> None:
        self.path, self.options, self.name = path, options, name
        self.stats: dict[Path, os.stat_result] = {}
        self._seen: object = None
        self._start: Metrics = {}  # the file's first row
        self._earlier: History = []  # of files that it has replaced
        self._history: History = []

    @property
    def written_at(self) -> float | None:
        return max((stat.st_mtime for stat in self.stats.values()), default=None)

    def poll(self) -> Run | None:
        """The run as it now stands. None if nothing has changed, or nothing is logged."""
        before, self.stats = self.stats.get(self.path), self._stats()
        marks = {file: (stat.st_ino, stat.st_size, stat.st_mtime_ns) for file, stat in self.stats.items()}
        seen, self._seen = self._seen, (marks, Status.read(self.path))
        if seen == self._seen:
            return None
        # What was written between the last look and the rotation lies under another name by now.
        last = None
        if before and (rotated := self._renamed(before)):
            with suppress(UsageError):
                last = self._read(rotated)
        return (self._read(self.path) if self.stats else None) or last

    def _read(self, path: Path) -> Run | None:
        try:
            runs = [run for run in read_runs(path, self.options) if run.is_called(self.name)]
        except NoRowsError:
            return None
        if not runs:
            return None
        run = runs[-1]
        if not run.history or self.path.is_dir():
            return run
        # A file that no longer begins as it did has been rotated, or is written anew after a resume.
        first, start = run.history[0]
        if self._history and (first > self._history[-1][0] or not start.items() >= self._start.items()):
            self._earlier = [row for row in self._history if row[0] < first]
        self._start, self._history = start, self._earlier + run.history
        return replace(run, history=self._history)

    def _stats(self) -> dict[Path, os.stat_result]:
        if (self.path / METRICS_FILE).exists():
            files = [self.path / name for name in (METRICS_FILE, EVENTS_FILE, STATUS_FILE)]
        else:
            files = [file for group in find_files(self.path) for file in group] if self.path.is_dir() else [self.path]
        stats = {}
        for file in files:
            with suppress(OSError):
                stats[file] = file.stat()
        return stats

    def _renamed(self, before: os.stat_result) -> Path | None:
        if self.path in self.stats and self.stats[self.path].st_ino == before.st_ino:
            return None
        with suppress(OSError), os.scandir(self.path.parent) as entries:
            return next((Path(entry) for entry in entries if entry.inode() == before.st_ino), None)
        return None
