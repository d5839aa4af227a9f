"""An alarm's cause where nothing can be asked: in a replay, in the report, or in somebody's own module."""

from collections.abc import Mapping, Sequence
from statistics import median

from lit_rlhf.causes.explanation import Explanation
from lit_rlhf.conditions import Condition
from lit_rlhf.conditions.metric_names import ENTROPY, KL, LENGTH, SCORE, STEP_KL, TASK_SCORE

METRICS = (SCORE, ENTROPY, LENGTH, KL, STEP_KL)
BEFORE, SINCE = 10, 6  # readings before a fall, and at most since
CALM = 0.1  # the share by which a measure of the policy may move
SMALL_KL = 0.02
CAVEAT = "judged from the metrics alone"


def guess_cause(alarms: Sequence[Condition], rows: Sequence[Mapping[str, float]]) -> Explanation:
    """The policy, unless the score fell off a cliff at which nothing else about the policy moved."""
    rows = [row for row in rows if SCORE in row]
    if all(alarm.metric in (SCORE, TASK_SCORE) and not alarm.is_early_sign for alarm in alarms):
        for since in range(1, min(SINCE, len(rows) - BEFORE) + 1):
            before, after = rows[-since - BEFORE : -since], rows[-since:]
            if _is_cliff(before, after) and _is_same_policy(before, after):
                evidence = (
                    f"{CAVEAT}, the reward or the prompts have changed: the score fell in one step, "
                    "while entropy, length and KL stayed as they were"
                )
                return Explanation("prompts", evidence, "training")
    return Explanation("unknown", f"{CAVEAT}, the policy is to blame")


def _is_cliff(before: Sequence[Mapping[str, float]], after: Sequence[Mapping[str, float]]) -> bool:
    high, low = ([row[SCORE] for row in rows] for rows in (before, after))
    return min(high) - max(low) > (median(high) - median(low)) / 2 > 0


def _is_same_policy(before: Sequence[Mapping[str, float]], after: Sequence[Mapping[str, float]]) -> bool:
    def stayed(name: str, slack: float = 0.0) -> bool:
        then, now = ([row[name] for row in rows if name in row] for rows in (before[-SINCE:], after))
        return bool(then and now) and abs(median(now) - median(then)) <= CALM * abs(median(then)) + slack

    has_small_steps = all(row.get(STEP_KL, 0) < SMALL_KL for row in (before[-1], *after))
    return has_small_steps and stayed(ENTROPY) and stayed(LENGTH) and (KL not in after[-1] or stayed(KL, SMALL_KL))
