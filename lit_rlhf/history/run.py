"""All that is known of a run, but for its responses."""

import re
import sys
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

from lit_rlhf.errors import UsageError
from lit_rlhf.events import EVENTS_FILE, Action, Baseline, Cause, Event
from lit_rlhf.history.config import CONFIG_FILE, flatten, parse_config, without_secrets
from lit_rlhf.history.files import read_records
from lit_rlhf.history.reading import METRICS_FILE, History, find_logs, read_logs
from lit_rlhf.history.status import STATUS_FILE, Status
from lit_rlhf.logs.log import Log, ReadOptions
from lit_rlhf.logs.trainers import OURS, Trainer
from lit_rlhf.tasks import TASKS, task_of_metrics

# An event's numbers. Older files have them only in the reason, in these phrases.
_NUMBERS: dict[str, tuple[type, tuple[Action, ...], str]] = {
    "restored_step": (int, ("rollback", "stop"), r"the weights of step (\d+)"),
    "kl_target": (float, ("adjust",), r"(?:hold kl/ref at|lower the target to) (\d+(?:\.\d+)?(?:e[-+]\d+)?)"),
}


@dataclass(frozen=True)
class Run:
    path: Path
    history: History
    events: list[Event] = field(default_factory=list)
    status: Status | None = None
    config: str = ""
    log: Log | None = None  # what was read, unless it is a run folder of ours

    @property
    def last_step(self) -> int:
        return self.history[-1][0] if self.history else 0

    @property
    def planned(self) -> int | None:
        """Iterations."""
        return self.status.planned if self.status else self.log.source.planned if self.log else None

    @property
    def trainer(self) -> Trainer:
        return self.log.naming.trainer if self.log else OURS

    def is_called(self, name: str | None) -> bool:
        return self.log.is_called(name) if self.log else name in (None, str(self.path), *self.path.parts)

    @property
    def is_going(self) -> bool:
        return self.status is not None and self.status.state == "running"

    @property
    def error(self) -> str:
        """What ended it, if it crashed."""
        return self.status.error if self.status else ""

    @cached_property
    def stop(self) -> Event | None:
        """The event that ended it, if a callback did."""
        return next((event for event in self.events if event.action == "stop" and event.step >= self.last_step), None)

    @cached_property
    def task(self) -> str:
        named = self.options.get("task")
        return named if isinstance(named, str) and named in TASKS else task_of_metrics(row for _, row in self.history)

    @cached_property
    def options(self) -> dict[str, Any]:
        return flatten(parse_config(self.config))


def read_run(path: Path, encoding: str | None = None) -> Run:
    """A run folder, or any trainer's log. Of several runs, the newest."""
    return read_runs(path, ReadOptions(encoding=encoding))[-1]


def read_runs(path: Path, options: ReadOptions) -> list[Run]:
    if (path / METRICS_FILE).exists():
        logs = find_logs(path, replace(options, is_live=is_run_folder(path)))
        if len(logs) < 2:
            return [_in_folder(path, logs[0] if logs else None)]
    logs = read_logs(path, options)
    # A search may have come upon a run folder, which holds more than its metrics.
    is_found = [path.is_dir() and log.path.name == METRICS_FILE and not log.name for log in logs]
    return [
        _in_folder(log.path.parent, log) if found else Run(Path(log.label), log.history, log=log)
        for log, found in zip(logs, is_found, strict=True)
    ]


def is_run_folder(path: Path) -> bool:
    return any((path / name).exists() for name in (STATUS_FILE, CONFIG_FILE, EVENTS_FILE))


def _in_folder(path: Path, log: Log | None) -> Run:
    try:
        config = (path / CONFIG_FILE).read_text("utf-8", "replace") if (path / CONFIG_FILE).exists() else ""
        events = [event for record in read_records(path / EVENTS_FILE) if (event := _event(record))]
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from error
    is_ours = log is None or (log.naming.trainer is OURS and is_run_folder(path))
    history = log.history if log else []
    return Run(path, history, events, Status.read(path), without_secrets(config), None if is_ours else log)


def _event(record: dict[str, Any]) -> Event | None:
    if record.get("action") not in get_args(Action):
        return None
    kinds = {"cause": Cause, "new_baseline": Baseline}
    more = {key: record[key] for key, kind in kinds.items() if record.get(key) in get_args(kind)}
    reason = str(record.get("reason"))
    for key, (kind, actions, phrase) in _NUMBERS.items():
        if type(record.get(key)) in (kind, int) and 0 <= record[key] < sys.maxsize:
            more[key] = kind(record[key])
        elif record["action"] in actions and (named := re.search(phrase, reason)):
            more[key] = kind(named[1])
    return Event(record["step"], str(record.get("callback")), record["action"], reason, **more)
