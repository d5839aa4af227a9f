"""A trainer's console output: verl's `step:1 - name:value`, or the dictionaries that the others print."""

import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from lit_rlhf.logs.json_files import parse
from lit_rlhf.logs.progress_bars import steps_by_bars
from lit_rlhf.logs.records import CONSOLE, HALF_WRITTEN, Metrics, Record, Source, from_rows, numbers, step_name

_ESCAPE = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
_NUMBER = r"(?:[\w.]{1,20}\()?([-+]?(?:nan|inf|\d[\d.]*(?:e[-+]?\d+)?))"  # perhaps in np.float64(...) or tensor(...)
_VERL_ROW = re.compile(r"step:(?<!\wstep:)(\d{1,15}) - (.*)")
_VERL_PAIR = re.compile(rf"(.+?):{_NUMBER}")
_VERL_CHECKPOINT = re.compile(r"local_global_step_folder: (.*?global_step_\d+)")
_VERL_PLAN = re.compile(r"Total training steps: (\d{1,15})")
_PAIR = re.compile(r"""[{ ]'([^']+)': '?(?:[\w.]{1,20}\()?([^,'(){}\[\]]+)""")
_OPENRLHF_STEP = re.compile(r"Global step (\d{1,15}): \{")


def read_console(text: str, chosen: Sequence[str]) -> Source | None:
    """None if no line holds metrics."""
    text = _ESCAPE.sub("", text)
    lines = text.split("\n")
    return _verl(text, lines) or _dictionaries(lines, chosen)


def _verl(text: str, lines: list[str]) -> Source | None:
    rows = filter(None, map(_VERL_ROW.search, lines))
    records = [Record(int(row[1]), _verl_metrics(row[2])) for row in rows]
    if not records:
        return None
    source = Source(CONSOLE, records, checkpoints=_VERL_CHECKPOINT.findall(text))
    shortest = min((len(record.metrics) for record in records[-4:-1]), default=0)
    if _VERL_ROW.search(lines[-1]) and len(records[-1].metrics) < shortest:
        records.pop()
        source.notes.append(HALF_WRITTEN)
    source.planned = int(plans[-1]) if (plans := _VERL_PLAN.findall(text)) else None
    source.is_finished = text.rfind("Final validation metrics") > text.rfind("Total training steps")
    return source


def _verl_metrics(text: str) -> Metrics:
    """A data set's name, which is part of a validation metric's, may hold colons and spaces."""
    parts = text.replace(" - ", ":").split(":")
    if len(parts) == 2 * (text.count(" - ") + 1) and "" not in parts:
        with suppress(ValueError):  # most lines are plain. Their names are shared, or they would fill the memory
            return dict(zip(map(sys.intern, parts[::2]), map(float, parts[1::2]), strict=True))
    metrics = {}
    for pair in text.split(" - "):
        name, _, value = pair.rpartition(":")
        try:
            metrics[name] = float(value)
        except ValueError:  # wrapped, or with a progress bar printed onto the line's end
            if found := _VERL_PAIR.match(pair):
                metrics |= numbers({found[1]: found[2]})
    metrics.pop("", None)
    return metrics


def _dictionaries(lines: list[str], chosen: Sequence[str]) -> Source | None:
    rows = {at: row for at, line in enumerate(lines) if "{" in line and (row := _dictionary(line))}
    numbered = {at: row for at, row in rows.items() if step_name(row, chosen)}
    # A config that is printed has neither a step nor an epoch. The Trainer of transformers prints only the epoch.
    dated = {at: numbers(row) for at, row in rows.items() if "epoch" in row and at not in numbered}
    if len(dated) > len(numbered):
        return steps_by_bars(lines, dated)
    logged = list(numbered.values()) or [row for row in rows.values() if len(numbers(row)) > 1]
    return from_rows(CONSOLE, logged, chosen) if logged else None


def _dictionary(line: str) -> dict[str, Any] | None:
    text = line[line.find("{") : line.rfind("}") + 1]  # empty, if it is half written
    row = parse(text) if text.startswith('{"') else dict(_PAIR.findall(text))
    if row and (step := _OPENRLHF_STEP.search(line)):
        row["step"] = step[1]
    return row
