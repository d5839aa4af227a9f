"""metrics.csv: one row for each step, on disk as soon as it is known."""

import csv
import io
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from lit_rlhf.history.files import is_count, write_atomically
from lit_rlhf.run.damaged_records import note_damage, whole_lines


class MetricsTable:
    def __init__(self, path: Path, keep_until: int) -> None:
        """Open the table, dropping the rows after step `keep_until`."""
        self.path = path
        self.columns = ["step"]
        self._last: dict[str, str] = {}
        self._last_at = 0  # where in the file the last row begins
        self._rewrite(lambda step: step <= keep_until)

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        """Add a row, or add to the last one if it has the same step."""
        row = {name: f"{value:.7g}" for name, value in metrics.items()} | {"step": str(step)}
        amends = self._last.get("step") == row["step"]
        if amends:
            row = self._last | row
        if not row.keys() <= set(self.columns):
            self.columns += [name for name in row if name not in self.columns]
            self._rewrite(lambda _: True)
        line = self._line(row.get(name, "") for name in self.columns)
        if amends:  # not in place, where a kill could leave a blend of the old row and the new
            write_atomically(self.path, self.path.read_bytes()[: self._last_at], line)
        else:
            with self.path.open("ab") as file:
                self._last_at = file.tell()
                file.write(line)
        self._last = row

    def _rewrite(self, keep: Callable[[int], bool]) -> None:
        header, *written = whole_lines(self.path) or [b"step"]
        names = _cells(header)
        read = [_row(names, line) for line in written]
        note_damage(self.path, read.count({}))
        rows = [row for row in read if row and keep(int(row["step"]))]
        self.columns = list(dict.fromkeys([*(names if "step" in names else ()), *self.columns]))
        lines = [
            self._line(self.columns),
            *(self._line(row.get(name) or "" for name in self.columns) for row in rows),
        ]
        write_atomically(self.path, *lines)
        self._last, self._last_at = rows[-1] if rows else {}, sum(map(len, lines[:-1]))

    @staticmethod
    def _line(cells: Iterable[str]) -> bytes:
        line = io.StringIO()
        csv.writer(line, lineterminator="\n").writerow(cells)
        return line.getvalue().encode()


def _cells(line: bytes) -> list[str]:
    try:
        return next(csv.reader([line.decode("utf-8-sig")]), [])
    except (UnicodeDecodeError, csv.Error):
        return []


def _row(names: list[str], line: bytes) -> dict[str, str]:
    """Empty unless it has a step, and a number or nothing under each other name."""
    try:
        row = dict(zip(names, _cells(line), strict=True))
        for cell in filter(None, row.values()):
            float(cell)
        return row if is_count(int(row["step"])) else {}
    except (ValueError, KeyError):
        return {}
