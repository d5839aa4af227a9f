"""What every format is read into: records in the order of their writing, under the trainer's own names."""

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Metrics = dict[str, float]
History = list[tuple[int, Metrics]]

MAX_STEP = 2**53  # which a float holds exactly
# Best first. `_step` counts the calls to Weights & Biases, which are steps only if the trainer has no counter.
STEP_NAMES = (
    *("train/global_step", "trainer/global_step", "step", "global_step/max_steps", "global_step"),
    *("training/global_step", "_step", "iteration", "iter", "steps", "update"),
)
RUN_NAMES = ("run", "run_id", "run_name", "experiment", "experiment_name", "name", "seed")
SPLIT_NAMES = ("split", "mode", "phase", "stage")
CONSOLE = "console output"
HALF_WRITTEN = "The last line is half written, and is left out."
COUNTED = "The log gives no step numbers, so its rows are counted."

_STEP = re.compile(r"(\d{1,15})(?:\.0*|/\d+)?")  # ms-swift writes 5/100


class Record(NamedTuple):
    step: int
    metrics: Metrics
    run: str = ""  # its name, where the file gives one


@dataclass
class Source:
    format: str
    records: list[Record]
    notes: list[str] = field(default_factory=list)
    has_steps: bool = True  # if not, the records' steps only count them
    is_finished: bool = False
    planned: int | None = None  # steps
    checkpoints: list[str] = field(default_factory=list)  # the folders that the log says it saved


def step_name(names: Container[str], chosen: Sequence[str]) -> str | None:
    return next((name for name in (*chosen, *STEP_NAMES) if name in names), None)


def as_step(value: Any) -> int | None:
    found = _STEP.fullmatch(str(value))
    return int(found[1]) if found else None


def in_split(metrics: Metrics, split: object) -> Metrics:
    """Some loops log validation under training's names, in rows of its own."""
    if split not in ("val", "valid", "validation", "eval", "test"):
        return metrics
    return {name if name.startswith(("val", "eval")) else f"eval_{name}": value for name, value in metrics.items()}


def numbers(row: Mapping[str, Any], prefix: str = "", depth: int = 4) -> Metrics:
    """Also those in quotes, as transformers prints them, and those in inner objects, as `outer/inner`."""
    metrics: Metrics = {}
    for name, value in row.items():
        if type(value) is float:
            metrics[prefix + name] = value
        elif type(value) is dict and depth:
            is_wrapper = not prefix and name in ("data", "metrics", "logs")
            metrics |= numbers(value, "" if is_wrapper else f"{prefix}{name}/", depth - 1)
        elif type(value) in (str, int):
            try:
                metrics[prefix + name] = float(value)
            except (ValueError, OverflowError):
                continue
    return metrics


def from_rows(format: str, rows: Sequence[Mapping[str, Any]], chosen: Sequence[str]) -> Source:
    """Objects that hold their step, as JSON and Weights & Biases keep them. `chosen` are the user's names for it."""
    names = set[str]().union(*rows)
    name = step_name(names, chosen)
    if name is None:
        logged = filter(None, map(numbers, rows))
        return Source(format, [Record(at, row) for at, row in enumerate(logged, 1)], [COUNTED], has_steps=False)
    run_name = next((key for key in RUN_NAMES if key in names), "")
    split_name = next((key for key in SPLIT_NAMES if key in names), "")
    records, step = [], 0
    for row in rows:
        own = as_step(row.get(name, row.get("eval/global_step")))
        if own is not None or "_step" in row:  # Weights & Biases logs between a trainer's steps too
            step, metrics = step if own is None else own, numbers(row)
            metrics.pop(name, None)
            records.append(Record(step, in_split(metrics, row.get(split_name)), str(row.get(run_name, ""))))
    return Source(format, records)
