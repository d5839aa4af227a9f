"""All that is known of a run, but for its responses."""

import re
import sys
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

from lit_rlhf.errors import UsageError
from lit_rlhf.events import EVENTS_FILE, Action, Baseline, Cause, Event
from lit_rlhf.history.config import CONFIG_FILE, flatten, parse_config, without_secrets
from lit_rlhf.history.files import read_records
from lit_rlhf.history.reading import METRICS_FILE, History, read_history
from lit_rlhf.history.status import Status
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

    @property
    def last_step(self) -> int:
        return self.history[-1][0] if self.history else 0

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
    """A run folder, or the bare metrics of a CSV file or of verl's console log."""
    if not path.is_dir():
        return Run(path, read_history(path, encoding=encoding))
    if not (path / METRICS_FILE).exists():
        inside = sorted(path.glob(f"*/{METRICS_FILE}"))
        hint = f" Did you mean {inside[-1].parent}?" if inside else ""
        raise UsageError(f"{path} is no run folder: it has no {METRICS_FILE}.{hint}")
    try:
        config = (path / CONFIG_FILE).read_text("utf-8", "replace") if (path / CONFIG_FILE).exists() else ""
        events = [event for record in read_records(path / EVENTS_FILE) if (event := _event(record))]
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return Run(path, read_history(path, is_live=True), events, Status.read(path), without_secrets(config))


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
