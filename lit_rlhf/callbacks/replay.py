"""Runs callbacks' decisions over a finished run, with no trainer."""

from collections.abc import Iterator, Mapping, Sequence

from lit_rlhf.callbacks.base import BEFORE_TRAINING, StabilityCallback, for_task
from lit_rlhf.callbacks.seams.coefficient import require_one_controller
from lit_rlhf.conditions import Reading
from lit_rlhf.conditions.metric_names import HELD
from lit_rlhf.errors import suggest, warn
from lit_rlhf.events import Event
from lit_rlhf.tasks import task_of_metrics


def replay(
    callbacks: Sequence[StabilityCallback], history: Sequence[tuple[int, Mapping[str, float]]], length: int
) -> Iterator[Event]:
    """The events of a run of `length` steps, up to the first stop or rollback, after which it would differ."""
    callbacks = for_task(callbacks, task_of_metrics(metrics for _, metrics in history))
    require_one_controller(callbacks)
    logged = {name for _, metrics in history for name in metrics}
    for callback in callbacks:
        needed = [*callback.required_metrics(), *(condition.metric for condition in callback.conditions)]
        for name in dict.fromkeys(name for name in needed if name not in logged):
            warn(f"{callback.name} skips what depends on {name!r}, which this run lacks.{suggest(name, logged)}")
        for gap in filter(None, (condition.blind_spot(logged) for condition in callback.conditions)):
            warn(f"{callback.name} cannot see {gap}.")

    for step, metrics in history:
        metrics = {} if metrics.get(HELD) else metrics
        progress = (step - 1) / length if step > 0 else BEFORE_TRAINING
        planned = [(callback, callback.plan(progress)) for callback in callbacks if step > 0]
        decided = [(callback, callback.decide(Reading(step, progress, metrics))) for callback in callbacks]
        events = [
            event for callback, decision in planned + decided if decision and (event := callback.event(step, decision))
        ]
        yield from (event for event in events if event.action not in ("stop", "rollback"))
        if endings := [event for event in events if event.action in ("stop", "rollback")]:
            yield endings[0]
            return
