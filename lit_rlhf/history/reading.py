"""Reads a run's metrics from a CSV file or from verl's console log."""

import math
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from io import StringIO
from pathlib import Path

from lit_rlhf.errors import UsageError, first_line, warn
from lit_rlhf.history.files import is_count
from lit_rlhf.prompts.delimited import Table
from lit_rlhf.prompts.text import open_text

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
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,.' \xa0\u202f]\d{3})+")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def read_history(path: Path, is_live: bool = False, encoding: str | None = None) -> History:
    """Each step's metrics under our names, in order. A folder stands for its metrics.csv.

    A file that `is_live` may have no row yet, or end in half of one.
    """
    path = path / METRICS_FILE if path.is_dir() else path
    text = _read_text(path, "utf-8" if is_live else encoding)
    if is_live:
        text = text[: text.rfind("\n") + 1]
        if not text.partition("\n")[2].strip("\n"):
            return []
    steps: dict[int, Metrics] = defaultdict(dict)
    for step, metrics in list(_console_rows(text.split("\n"))) or _csv_rows(path, text):
        steps[step] |= metrics
    if not steps:
        raise UsageError(f"{path} holds no rows of metrics.")
    return [(step, _with_our_names(steps[step])) for step in sorted(steps)]


def finite_values(history: History, name: str) -> list[float]:
    return [metrics[name] for _, metrics in history if math.isfinite(metrics.get(name, math.nan))]


def _read_text(path: Path, encoding: str | None) -> str:
    try:
        if path.stat().st_size <= (limit := MAX_MIB * 2**20):
            # A pipe cannot be read twice, so its encoding is not looked for.
            with open_text(path, encoding or (None if path.is_file() else "utf-8"), errors="replace") as file:
                if len(text := file.read(limit + 1)) <= limit:
                    return text
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"Cannot read {path}: {getattr(error, 'strerror', None) or first_line(error)}.") from error
    raise UsageError(f"{path} is too long: the limit for such a file is {MAX_MIB} MiB.")


def _console_rows(lines: list[str]) -> Iterator[tuple[int, Metrics]]:
    for line in lines:
        if row := _CONSOLE_ROW.search(_COLOUR.sub("", line)):
            pairs = (_CONSOLE_PAIR.match(piece) for piece in row[2].split(" - "))
            yield int(row[1]), {pair[1]: value for pair in pairs if pair and (value := _number(pair[2])) is not None}


def _csv_rows(path: Path, text: str) -> Iterator[tuple[int, Metrics]]:
    table = Table.find(StringIO(text), path, _STEP_COLUMNS)
    own = [cell.strip() for cell in table.header] if table else []
    step_column = next((name for name in _STEP_COLUMNS if name in map(str.lower, own)), None)
    if table is None or step_column is None or len(own) < 2:
        raise UsageError(
            f"{path} is neither a CSV file with a column `step`, nor a verl log with lines `step:1 - ...`."
        )
    # Our names are in lower case; a user's own keep theirs, unless all were changed.
    names = own if step_column in own else [name.lower() for name in own]
    table.require_distinct(names)
    numbers = _Numbers(has_decimal_commas=table.delimiter != ",")
    for origin, cells, _ in table.lines(may_be_short=True):
        row = dict(zip(names, cells, strict=False))
        yield numbers.step(row.pop(step_column, ""), origin, step_column), numbers.metrics(row, origin)
    numbers.review()


class _Numbers:
    """Reads a table's cells. Where a comma does not divide them, a spreadsheet may use it for the decimal point."""

    def __init__(self, has_decimal_commas: bool) -> None:
        self.has_decimal_commas = has_decimal_commas
        self.numeric, self.unreadable = set[str](), dict[str, str]()
        self.has_plain_step = False
        self.decimal_marks: set[str] = set()  # that some cell leaves no doubt of
        self.doubts: dict[str, str] = {}  # by mark, a cell in which it may as well divide thousands

    def step(self, cell: str, origin: str, column: str) -> int:
        self.has_plain_step |= cell.isdecimal()
        is_grouped = _THOUSANDS.fullmatch(cell) and (self.has_decimal_commas or "." not in cell)
        if is_grouped and (self.has_plain_step or not cell.endswith((".000", ",000"))):
            cell = re.sub(r"\D", "", cell)
        elif is_grouped:
            raise UsageError(
                f"{origin}: the step {cell} may be {cell[:-4]} or a thousand times that. Write it plainly."
            )
        step = _number(cell.replace(",", ".") if self.has_decimal_commas else cell)
        if step is None or not step.is_integer() or not is_count(int(step)):
            raise UsageError(f"{origin} has no whole number, from 0 up, in its column {column!r}.")
        return int(step)

    def metrics(self, row: dict[str, str], origin: str) -> Metrics:
        metrics = {}
        for name, cell in row.items():
            if (value := _number(cell.replace(",", ".") if self.has_decimal_commas else cell)) is None:
                if cell:
                    self.unreadable.setdefault(name, f"{origin}, column {name!r}: {cell!r:.40} is not a number.")
                continue
            metrics[name] = value
            if self.has_decimal_commas and (mark := "," if "," in cell else "." if "." in cell else ""):
                if _THOUSANDS.fullmatch(cell.lstrip("-")):
                    self.doubts.setdefault(mark, f"{origin}, column {name!r}: {cell}")
                else:
                    self.decimal_marks.add(mark)
        self.numeric |= metrics.keys()
        return metrics

    def review(self) -> None:
        for mark, cell in self.doubts.items():
            if mark not in (self.decimal_marks or {"."}):
                kind = "comma" if mark == "," else "point"
                raise UsageError(f"{cell} may have a decimal {kind}, or one between thousands. Write it plainly.")
        for name, problem in self.unreadable.items():
            if name in self.numeric:
                raise UsageError(problem)
            warn(f"{problem} The column is left out.")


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
