"""Judges a run from outside as it grows, and tells each event once."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from lit_rlhf.conditions import Condition, Reading
from lit_rlhf.conditions.base import reading_of
from lit_rlhf.events import Baseline, Event
from lit_rlhf.history.reading import History
from lit_rlhf.history.run import Run


class Rules(Protocol):
    @property
    def conditions(self) -> Sequence[Condition]: ...

    def judge(self, reading: Reading) -> list[Event]: ...

    def on_new_baseline(self, baseline: Baseline) -> None: ...


class Watcher:
    """Where steps that it has judged change, as after a restart, it judges the run again with fresh rules."""

    def __init__(self, make_rules: Callable[[Run], Rules], planned: int | None = None, after_step: int = -1) -> None:
        self.make_rules, self.planned, self.after_step = make_rules, planned, after_step
        self.rules: Rules | None = None
        self.judged: History = []
        self.task = ""
        self.told: set[tuple[int, str, str]] = set()

    def new_events(self, run: Run) -> Iterator[Event]:
        """With the events of a run that has callbacks of its own. Within a step, a stop or a rollback comes last."""
        for event in self._events(run):
            if event.step > self.after_step and _key(event) not in self.told:
                self.told.add(_key(event))
                yield event

    def _events(self, run: Run) -> Iterator[Event]:
        own: dict[int, list[Event]] = {}
        for event in run.events:
            own.setdefault(event.step, []).append(event)
        if self.rules is None or run.task != self.task or not _begins_with(run.history, self.judged):
            self.rules, self.judged, self.task = self.make_rules(run), [], run.task
            for condition in self.rules.conditions:
                condition.silent_until = max(condition.silent_until, self.after_step)
        for step, metrics in run.history[len(self.judged) :]:
            self.judged.append((step, metrics))
            for event in own.get(step, ()):  # the run could ask for the cause, so it knows better
                if event.new_baseline:
                    self.rules.on_new_baseline(event.new_baseline)
            events = [*own.get(step, ()), *self.rules.judge(reading_of(step, metrics, self.planned or run.planned))]
            yield from sorted(events, key=lambda event: event.is_alarm)
            for restored in (event.restored_step for event in own.get(step, ()) if event.restored_step is not None):
                for condition in self.rules.conditions:
                    condition.forget_after(restored)
        yield from run.events  # those of a step whose row is not written yet


def _key(event: Event) -> tuple[int, str, str]:
    return event.step, event.callback, event.action


def _begins_with(history: History, judged: History) -> bool:
    """A NaN differs from itself, but not as text."""
    return len(judged) <= len(history) and all(
        old == new or str(old) == str(new) for old, new in zip(judged, history, strict=False)
    )
