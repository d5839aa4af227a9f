"""CSV and TSV: a column for each metric, a row for each value, or the export of a chart in Weights & Biases."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from io import StringIO
from pathlib import Path

from lit_rlhf.errors import UsageError, warn
from lit_rlhf.logs.records import (
    COUNTED,
    HALF_WRITTEN,
    MAX_STEP,
    RUN_NAMES,
    SPLIT_NAMES,
    STEP_NAMES,
    Metrics,
    Record,
    Source,
    in_split,
    step_name,
)
from lit_rlhf.prompts.delimited import Table
from lit_rlhf.prompts.rows import plain_name

_HEAD = 2**22  # characters that are searched for a header, as StringIO copies each into four bytes
_METRIC_COLUMNS = ("tag", "metric", "key", "name")  # beside `value`
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,.' \xa0\u202f]\d{3})+")
_GROUPED = re.compile(r"(-?[1-9]\d{0,2}(?:([,.' \xa0\u202f])\d{3})+)((?!\2)[.,]\d+)")  # with decimals, so beyond doubt
_CHART_COLUMN = re.compile(r"(.+) - (.+)")  # the run, and the metric
_ABSENT = {"", "-", "na", "n/a", "#n/a", "none", "null"}


def find_table(path: Path, text: str, chosen: Sequence[str]) -> Table | None:
    table = Table.find(StringIO(text[:_HEAD]), path, [*map(plain_name, chosen), *STEP_NAMES])
    return table if table and len(table.header) > 1 else None


def step_column(table: Table, chosen: Sequence[str]) -> int | None:
    names = list(map(plain_name, table.header))
    name = step_name(names, list(map(plain_name, chosen)))
    return None if name is None else names.index(name)


def read_table(table: Table, text: str, chosen: Sequence[str]) -> Source:
    source, at = Source("a CSV file", []), step_column(table, chosen)
    names = [cell.strip() for cell in table.header]
    if at is None:
        source.notes, source.has_steps = [COUNTED], False
    elif names[at] != names[at].lower() and names[at] not in chosen and not any(map(_CHART_COLUMN.match, names)):
        names = [name.lower() for name in names]  # ours are in lower case; a user's keep theirs, unless all changed
    table.require_distinct(names)
    if _is_cut_short(table, text):
        text = text[: text.rfind("\n") + 1]
        source.notes.append(HALF_WRITTEN)

    source.records = list(_records(replace(table, file=StringIO(text)), names, at))
    if all(_CHART_COLUMN.match(name) or place == at for place, name in enumerate(names)):
        source.format, source.records = "a chart's export from Weights & Biases", _by_run(source.records)
        if at is not None and names[at] == "Step":
            source.notes.append("Its steps are the chart's, which under TRL and OpenRLHF count the calls to log.")
    return source


def _is_cut_short(table: Table, text: str) -> bool:
    before, _, last = text.rpartition("\n")
    previous = before[before.rfind("\n") + 1 :]
    if not last or before.count("\n") < table.header_line:
        return False
    cells = last.split(table.delimiter)
    ends_in_an_exponent = re.fullmatch(r"-|-?[\d.,]+[eE][-+]?", cells[-1].strip())
    return bool(ends_in_an_exponent) or len(cells) < len(table.header) <= previous.count(table.delimiter) + 1


def _records(table: Table, names: list[str], at: int | None) -> Iterator[Record]:
    metric_column = next((name for name in _METRIC_COLUMNS if name in names), "") if "value" in names else ""
    run_column = next((name for name in RUN_NAMES if name in names and name != metric_column), "")
    split_column = next((name for name in SPLIT_NAMES if name in names), "")
    # Weights & Biases logs between a trainer's steps too.
    may_lack_step = at is not None and names[at] != "_step" and "_step" in names
    numbers, step = _Numbers(has_decimal_commas=table.delimiter != ","), 0
    for origin, cells, _ in replace(table, is_spaced=True).lines(may_be_short=True):  # no space means anything
        row = dict(zip(names, cells, strict=False))
        row.pop("", None)  # the index that pandas writes
        if at is None:
            step += 1
        elif (cell := row.pop(names[at], "") or row.get("eval/global_step", "")) or not may_lack_step:
            step = numbers.step(cell, origin, names[at])
        run, split = row.pop(run_column, ""), row.pop(split_column, "")
        if metric_column:
            row = {row.get(metric_column, ""): row.get("value", "")}
        yield Record(step, in_split(numbers.metrics(row, origin), split), run)
    numbers.review()


def _by_run(records: list[Record]) -> list[Record]:
    split = []
    for step, metrics, _ in records:
        runs: dict[str, Metrics] = {}
        for column, value in metrics.items():
            run, _, name = column.rpartition(" - ")
            if not name.endswith(("__MIN", "__MAX")):
                runs.setdefault(run, {})[name] = value
        split += [Record(step, row, run) for run, row in runs.items()]
    return split


class _Numbers:
    """Reads a table's cells. A spreadsheet may write a decimal comma, in quotes if commas also divide the cells."""

    def __init__(self, has_decimal_commas: bool) -> None:
        self.has_decimal_commas = has_decimal_commas
        self.numeric, self.unreadable = set[str](), dict[str, str]()
        self.has_plain_step = False
        self.decimal_marks: set[str] = set()  # that some cell leaves no doubt of
        self.doubts: dict[str, str] = {}  # by mark, a cell in which it may as well divide thousands

    def step(self, cell: str, origin: str, column: str) -> int:
        cell = cell.partition("/")[0] if "/" in column else cell  # ms-swift writes 5/100
        self.has_plain_step |= cell.isdecimal()
        is_grouped = _THOUSANDS.fullmatch(cell) and (self.has_decimal_commas or "." not in cell)
        if is_grouped and (self.has_plain_step or not cell.endswith((".000", ",000"))):
            cell = re.sub(r"\D", "", cell)
        elif is_grouped:
            raise UsageError(
                f"{origin}: the step {cell} may be {cell[:-4]} or a thousand times that. Write it plainly."
            )
        step = _number(cell.replace(",", ".") if self.has_decimal_commas else cell)
        if step is None or not step.is_integer() or not 0 <= step < MAX_STEP:
            raise UsageError(f"{origin} has no whole number, from 0 up, in its column {column!r}.")
        return int(step)

    def metrics(self, row: dict[str, str], origin: str) -> Metrics:
        try:
            metrics = {} if self.has_decimal_commas else {name: float(cell) for name, cell in row.items() if cell}
        except ValueError:
            metrics = {}
        metrics = metrics or self._cell_by_cell(row, origin)
        self.numeric.update(metrics)
        return metrics

    def _cell_by_cell(self, row: dict[str, str], origin: str) -> Metrics:
        metrics = {}
        for name, cell in row.items():
            if grouped := _GROUPED.fullmatch(cell):
                cell = grouped[1].replace(grouped[2], "") + grouped[3]
            cell, unit = (cell[:-1].rstrip(), 100) if cell.endswith("%") else (cell, 1)
            if (value := _number(cell.replace(",", "."))) is None:
                if name not in self.unreadable and cell.lower() not in _ABSENT:
                    self.unreadable[name] = f"{origin}, column {name!r}: {row[name]!r:.40} is not a number."
                continue
            metrics[name] = value / unit
            if mark := "," if "," in cell else "." if "." in cell else "":
                if _THOUSANDS.fullmatch(cell.lstrip("-")):
                    self.doubts.setdefault(mark, f"{origin}, column {name!r}: {cell}")
                else:
                    self.decimal_marks.add(mark)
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
