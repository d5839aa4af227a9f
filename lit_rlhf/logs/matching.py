"""Tells whether two logs show one run, by their scores, as far as a console rounds them."""

import math
from collections.abc import Sequence

from lit_rlhf.conditions.metric_names import LOSS, SCORE
from lit_rlhf.logs.log import Log

AGREEING = 0.9  # the share of the steps that both hold. Two runs with one seed agree at first
OPENING = 5  # scores that are looked for in the other log


def scores(log: Log) -> dict[int, float]:
    name = SCORE if SCORE in log.names else LOSS
    return {step: row[name] for step, row in log.history if name in row}


def is_same_run(one: Log, other: Log) -> bool:
    if not (one.source.has_steps and other.source.has_steps):
        return place_in(one, other) is not None or place_in(other, one) is not None
    ours, theirs = scores(one), scores(other)
    shared = ours.keys() & theirs.keys()
    return _agree([ours[step] for step in shared], [theirs[step] for step in shared])


def place_in(part: Log, whole: Log) -> int | None:
    """How many of the whole's scores come before the part's first, whatever the steps are called."""
    ours, theirs = list(scores(part).values()), list(scores(whole).values())
    for at in range(max(len(theirs) - OPENING, 0) + 1):
        if _agree(ours[:OPENING], theirs[at : at + OPENING]):
            return at if _agree(ours, theirs[at:]) else None
    return None


def _agree(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    close = [math.isclose(one, other, rel_tol=1e-3, abs_tol=6e-4) for one, other in zip(ours, theirs, strict=False)]
    return sum(close) > AGREEING * len(close)
