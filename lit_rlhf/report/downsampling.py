"""Chooses the iterations of a long run that the conditions are replayed on, as each takes half a millisecond.

In a run of more than 5,000 iterations, the conditions are replayed on the first 200, the last 1,000, about 2,000 evenly
spaced ones, up to 500 validations, and the 150 around each main metric's two sharpest moves. So an alarm that passed
may be missed. Score drops and curves use every iteration.
"""

import heapq
import math
from collections.abc import Iterator

from lit_rlhf.conditions.base import mean
from lit_rlhf.conditions.metric_names import (
    DIVERSITY,
    ENGINE_KL,
    ENTROPY,
    GRAD_NORM,
    KL,
    LENGTH,
    LOSS,
    SCORE,
    STEP_KL,
    VALIDATION,
    VALIDATION_LOSS,
)
from lit_rlhf.history.reading import History

JUDGED_WHOLE = 5_000  # iterations
OPENING, ENDING, SPREAD, VALIDATIONS = 200, 1_000, 2_000, 500
BLOCK, SHARPEST_MOVES = 50, 2  # iterations; and how many places are kept for each metric
WATCHED = (SCORE, KL, STEP_KL, ENGINE_KL, ENTROPY, LENGTH, DIVERSITY, GRAD_NORM, LOSS)


def downsample(rows: History) -> History:
    """The start, the end, an even sample, and the surroundings of each metric's sharpest moves."""
    if len(rows) <= JUDGED_WHOLE:
        return rows
    every = range(len(rows))
    validated = [at for at in every if VALIDATION in rows[at][1] or VALIDATION_LOSS in rows[at][1]]
    kept = {*every[:OPENING], *every[-ENDING:], *every[:: len(rows) // SPREAD]}
    kept.update(validated[:: -math.ceil(len(validated) / VALIDATIONS) or 1])
    for name in WATCHED:
        for start in _sharpest_moves(rows, name):
            kept.update(every[start - BLOCK : start + 2 * BLOCK])
    return [rows[at] for at in sorted(kept)]


def _sharpest_moves(rows: History, name: str) -> Iterator[int]:
    """Where the blocks start that lie furthest from their two neighbours."""
    blocks = {at: [row[name] for _, row in rows[at : at + BLOCK] if name in row] for at in range(0, len(rows), BLOCK)}
    starts = [at for at, values in blocks.items() if values]
    levels = [mean(blocks[at]) for at in starts]

    def sharpness(at: int) -> float:
        size = abs(2 * levels[at] - levels[at - 1] - levels[at + 1])
        return math.inf if math.isnan(size) else size

    return (starts[at] for at in heapq.nlargest(SHARPEST_MOVES, range(1, len(starts) - 1), key=sharpness))
