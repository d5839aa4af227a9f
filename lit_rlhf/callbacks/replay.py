"""Runs callbacks' decisions over a run's metrics, with no trainer."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from lit_rlhf.callbacks.base import StabilityCallback, for_task
from lit_rlhf.callbacks.hooks.coefficient import require_one_controller
from lit_rlhf.conditions import Condition, Reading
from lit_rlhf.conditions.base import reading_of
from lit_rlhf.errors import suggest, warn
from lit_rlhf.events import Baseline, Event
from lit_rlhf.tasks import task_of_metrics


class Replay:
    """Those of the callbacks that are for this task."""

    def __init__(self, callbacks: Sequence[StabilityCallback], task: str) -> None:
        self.callbacks = for_task(callbacks, task)
        require_one_controller(self.callbacks)

    @property
    def conditions(self) -> list[Condition]:
        return [condition for callback in self.callbacks for condition in callback.conditions]

    @property
    def phased(self) -> list[str]:
        """The names of those that work by shares of the run."""
        return [each.name for each in self.callbacks if not all(window.is_whole_run for window in each.windows())]

    def warn_of_gaps(self, logged: Collection[str]) -> None:
        for callback in self.callbacks:
            needed = [*callback.required_metrics(), *(condition.metric for condition in callback.conditions)]
            for name in dict.fromkeys(name for name in needed if name not in logged):
                warn(f"{callback.name} skips what depends on {name!r}, which this run lacks.{suggest(name, logged)}")
            for gap in filter(None, (condition.blind_spot(logged) for condition in callback.conditions)):
                warn(f"{callback.name} cannot see {gap}.")

    def judge(self, reading: Reading) -> list[Event]:
        planned = [(each, each.plan(reading.progress)) for each in self.callbacks if reading.step > 0]
        decided = [(each, each.decide(reading)) for each in self.callbacks]
        events = (callback.event(reading.step, decision) for callback, decision in planned + decided if decision)
        return [event for event in events if event]

    def on_new_baseline(self, baseline: Baseline) -> None:
        for callback in self.callbacks:
            callback.on_new_baseline(baseline)

    def events(self, history: Sequence[tuple[int, Mapping[str, float]]], length: int) -> Iterator[Event]:
        """Those of a run of `length` steps, up to the first stop or rollback, after which it would differ."""
        self.warn_of_gaps({name for _, metrics in history for name in metrics})
        for step, metrics in history:
            for event in sorted(self.judge(reading_of(step, metrics, length)), key=lambda event: event.is_alarm):
                yield event
                if event.is_alarm:
                    return


def replay(
    callbacks: Sequence[StabilityCallback], history: Sequence[tuple[int, Mapping[str, float]]], length: int
) -> Iterator[Event]:
    return Replay(callbacks, task_of_metrics(metrics for _, metrics in history)).events(history, length)
