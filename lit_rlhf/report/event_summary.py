"""Which of a run's events are told, and what those of one iteration come to together."""

import math
import re
from collections.abc import Sequence
from typing import get_args

from lit_rlhf.events import Action, Event
from lit_rlhf.history.run import Run
from lit_rlhf.report.words import listed

TOLD = 3  # of each kind
SEVERITY = get_args(Action)  # the most severe last
_SHARE = re.compile(r"the learning rate (?:at|to) (\d+(?:\.\d+)?(?:e[-+]\d+)?) of its schedule")


def notable(events: Sequence[Event], most: int) -> dict[int, list[Event]]:
    """All events of at most so many iterations: those with the most severe kinds, and the next kind evenly thinned."""
    by_step: dict[int, list[Event]] = {}
    for event in events:
        by_step.setdefault(event.step, []).append(event)
    kinds = {step: most_severe(alike) for step, alike in by_step.items()}
    kept: list[int] = []
    for action in reversed(SEVERITY):
        if (room := most - len(kept)) > 0:
            steps = [step for step, kind in kinds.items() if kind == action]
            kept += steps[:: max(math.ceil(len(steps) / room), 1)]
    return {step: by_step[step] for step in sorted(kept)}


def most_severe(events: Sequence[Event]) -> Action:
    return max((event.action for event in events), key=SEVERITY.index)


def was_undone(run: Run, step: int) -> bool:
    """Whether the weights that sampled this iteration, those of the one before, were given up later."""
    return any(each.restored_step is not None and each.restored_step < step - 1 < each.step for each in run.events)


def describe_events(run: Run) -> list[str]:
    """The last alarms and rollbacks, and the end, each with all else that happened in its iteration."""
    cleared = [event for event in run.events if event.cause and event.action in ("adjust", "pause", "warn")]
    rollbacks = [event for event in run.events if event.action == "rollback"]
    notes = [f"The run was rolled back {len(rollbacks):,} times."] if len(rollbacks) > TOLD else []
    shares = combined_shares(run)
    for step in sorted({event.step for event in [*cleared[-TOLD:], *rollbacks[-TOLD:], *filter(None, [run.stop])]}):
        alike = sorted((e for e in run.events if e.step == step), key=lambda event: -SEVERITY.index(event.action))
        sentences = dict.fromkeys(event.sentence for event in alike)
        notes.append(" ".join([f"At iteration {step:,},", *sentences, *filter(None, [shares.get(step)])]))
    return notes


def combined_shares(run: Run) -> dict[int, str]:
    """By iteration, where several callbacks scale the learning rate: an event gives only its own callback's factor."""
    if run.options.get("lift_remedies"):  # factors were dropped at a resume, which no event tells
        return {}
    factors: dict[str, float] = {}
    sentences = {}
    for event in run.events:
        if event.action in ("adjust", "rollback") and (share := _SHARE.search(event.reason)):
            factors[event.callback] = float(share[1])
            scaling = {name: factor for name, factor in factors.items() if factor != 1}
            if scaling.keys() - {event.callback} or event.step in sentences:
                parts = listed([f"{name}'s {factor:.3g}" for name, factor in factors.items()])
                product = math.prod(scaling.values())
                sentences[event.step] = f"With {parts} together, the rate is {product:.2g} of its schedule."
    return sentences
