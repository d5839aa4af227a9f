"""Reads the metrics in a file or a folder, whichever trainer wrote them."""

import math
from pathlib import Path

from lit_rlhf.errors import UsageError
from lit_rlhf.logs.checkpoints import with_saved_steps
from lit_rlhf.logs.folders import search
from lit_rlhf.logs.log import Log, ReadOptions, read_files
from lit_rlhf.logs.records import History

METRICS_FILE = "metrics.csv"


class NoRowsError(UsageError):
    """Nothing is logged there, at least so far."""


def find_logs(path: Path, options: ReadOptions) -> list[Log]:
    """Each run, with the newest last. Empty if nothing has been logged yet."""
    if (path / METRICS_FILE).exists():
        return read_files([path / METRICS_FILE], options)
    return list(map(with_saved_steps, search(path, options) if path.is_dir() else read_files([path], options)))


def read_logs(path: Path, options: ReadOptions) -> list[Log]:
    if logs := find_logs(path, options):
        return logs
    if path.is_dir() and not (path / METRICS_FILE).exists():
        raise NoRowsError(f"{path} is no run folder, as it has no {METRICS_FILE}, and no other log was found in it.")
    raise NoRowsError(
        f"{path} holds no rows of metrics. A log is CSV or JSON with a `step`, a trainer's console output, "
        "or a file of TensorBoard or Weights & Biases."
    )


def read_history(path: Path, encoding: str | None = None) -> History:
    """Each step's metrics under our names, in order. Of several runs, the newest."""
    return read_logs(path, ReadOptions(encoding=encoding))[-1].history


def finite_values(history: History, name: str) -> list[float]:
    return [metrics[name] for _, metrics in history if math.isfinite(metrics.get(name, math.nan))]
