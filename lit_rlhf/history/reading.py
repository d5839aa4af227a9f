"""Reads a run's metrics from a CSV file or from verl's console log."""

import csv
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from lit_rlhf.errors import UsageError, first_line, warn
from lit_rlhf.history.files import is_count, read_text

METRICS_FILE = "metrics.csv"
MAX_MIB = 512

Metrics = dict[str, float]
History = list[tuple[int, Metrics]]

# Ours, and verl's names for the same in its various releases, best first.
VERL_NAMES = {
    "kl/ref": ("actor/reward_kl_penalty", "critic/kl", "actor/kl_loss"),
    "kl/coef": ("actor/reward_kl_penalty_coeff", "critic/kl_coeff", "actor/kl_coef"),
    "kl/step": ("actor/ppo_kl",),
    "reward/score": ("critic/score/mean",),
    "actor/entropy": ("actor/entropy_loss",),
    "actor/clip_fraction": ("actor/pg_clipfrac",),
    "critic/loss": ("critic/vf_loss",),
    "critic/explained_variance": ("critic/vf_explained_var",),
    "response/length": ("response_length/mean",),
    "response/truncated": ("response_length/clip_ratio",),
}
_VERL_VALIDATION = re.compile(r"val/test_score/.*|val-core/.*/mean@\d+")
_STEP_COLUMNS = ("step", "_step", "global_step", "training/global_step")
_CONSOLE_ROW = re.compile(r"\bstep:(\d{1,15}) - (.*)")
_CONSOLE_PAIR = re.compile(r"(\S+):(?:\w+\.\w+\()?([-+]?(?:nan|inf|\d[\d.]*(?:e[-+]?\d+)?))")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def read_history(path: Path, is_live: bool = False) -> History:
    """Each step's metrics under our names, in order. A folder stands for its metrics.csv.

    A file that `is_live` may have no row yet, or end in half of one.
    """
    path = path / METRICS_FILE if path.is_dir() else path
    lines = _read_text(path).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    if is_live:
        lines.pop()
        if not any(lines[1:]):
            return []
    steps: dict[int, Metrics] = defaultdict(dict)
    for step, metrics in list(_console_rows(lines)) or _csv_rows(path, lines):
        steps[step] |= metrics
    if not steps:
        raise UsageError(f"{path} holds no rows of metrics.")
    return [(step, _with_our_names(steps[step])) for step in sorted(steps)]


def finite_values(history: History, name: str) -> list[float]:
    return [metrics[name] for _, metrics in history if math.isfinite(metrics.get(name, math.nan))]


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return read_text(file, path, MAX_MIB)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error


def _console_rows(lines: list[str]) -> Iterator[tuple[int, Metrics]]:
    for line in lines:
        if row := _CONSOLE_ROW.search(_COLOUR.sub("", line)):
            pairs = (_CONSOLE_PAIR.match(piece) for piece in row[2].split(" - "))
            yield int(row[1]), {pair[1]: value for pair in pairs if pair and (value := _number(pair[2])) is not None}


def _csv_rows(path: Path, lines: list[str]) -> Iterator[tuple[int, Metrics]]:
    skipped, delimiter, names, step_column = _find_header(path, lines)
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise UsageError(f"{path}, line {skipped} has two columns named {repeated[0]!r}.")
    numeric, unreadable = set[str](), dict[str, str]()
    for number, cells in _records(path, lines, skipped, delimiter):
        if any(cell.strip() for cell in cells[len(names) :]):
            raise UsageError(f"{path}, line {number} has {len(cells)} cells, but the header has {len(names)}.")
        metrics = {}
        for name, cell in zip(names, map(str.strip, cells), strict=False):
            # Where a comma does not divide cells, a spreadsheet uses it for the decimal point.
            if (value := _number(cell.replace(",", ".") if delimiter != "," else cell)) is not None:
                metrics[name] = value
            elif cell:
                unreadable.setdefault(name, f"{path}, line {number}, column {name!r}: {cell!r:.40} is not a number.")
        numeric |= metrics.keys()
        if not (step := metrics.pop(step_column, math.nan)).is_integer() or not is_count(int(step)):
            raise UsageError(f"{path}, line {number} has no whole number, from 0 up, in its column {step_column!r}.")
        yield int(step), metrics
    for name, problem in unreadable.items():
        if name in numeric:
            raise UsageError(problem)
        warn(f"{problem} The column is left out.")


def _records(path: Path, lines: list[str], skipped: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold something, with the line that each begins on."""
    # Strict, or a stray quote would swallow all rows after it.
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    number = skipped + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield number, cells
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{path}, line {number} has a stray quote or an endless cell: {first_line(error)}") from error


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str], str]:
    """The lines up to and with the header, its delimiter, its names, and the one that holds the step."""
    for number, line in enumerate(lines[:20], 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip().lower() for cell in cells]
            if len(names) > 1 and (step := next((name for name in _STEP_COLUMNS if name in names), None)):
                # Our names are in lower case; a user's own keep theirs, unless all were changed.
                own = [cell.strip() for cell in cells]
                return number, delimiter, own if step in own else names, step
    raise UsageError(f"{path} is neither a CSV file with a column `step`, nor a verl log with lines `step:1 - ...`.")


def _number(text: str) -> float | None:
    try:
        return float(text.replace("−", "-"))
    except ValueError:
        return None


def _with_our_names(metrics: Metrics) -> Metrics:
    if "response/distinct_2" in metrics:  # one of ours, where actor/kl_loss means something else
        return metrics
    renamed = {ours: metrics[name] for ours, names in VERL_NAMES.items() for name in reversed(names) if name in metrics}
    if scores := [value for name, value in metrics.items() if _VERL_VALIDATION.fullmatch(name)]:
        renamed["val/score"] = sum(scores) / len(scores)
    return renamed | metrics
