"""Has the reward broken or changed? Stored responses are scored again, and nothing is sampled."""

import math
from dataclasses import replace

from lit_rlhf.causes.archive import Batch, Scored, responses
from lit_rlhf.causes.estimates import Estimate, average, correlation, finite, spread
from lit_rlhf.causes.explanation import Explanation
from lit_rlhf.causes.lab import Lab
from lit_rlhf.events import Baseline

MOST_RESPONSES = 128
LEAST_SHIFT = 0.2  # of the scores' spread; a reward model's rounding stays far below it
SIGMAS, SIGMAS_WHILE_BROKEN = 4.0, 1.5  # a judge may score one response differently each time
RESCALED = 3.0
RELATED = 0.3  # the correlation from which old and new scores rank alike


def check_reward(lab: Lab, is_resumed: bool = False) -> Explanation | None:
    """After a resume, the user may have meant a reward that ranks quite differently."""
    found = _compare(lab, lab.archive.controls, as_validation=False, is_resumed=is_resumed)
    if found is None or found.is_outage:
        return found
    baseline: Baseline = "all" if lab.shares_reward else "training"
    return replace(found, new_baseline=baseline)


def check_validation_reward(lab: Lab) -> Explanation | None:
    """Training does not depend on it, so even if it is broken there is nothing to hold."""
    found = None if lab.shares_reward else _compare(lab, lab.archive.validation, as_validation=True, is_resumed=True)
    return found and Explanation("validation changed", f"in validation, {found.evidence}", "validation")


def _compare(lab: Lab, batches: list[Batch], as_validation: bool, is_resumed: bool) -> Explanation | None:
    stored = [scored for scored in responses(batches) if finite([scored.scores.total])]
    stored = stored[:: math.ceil(len(stored) / MOST_RESPONSES) or 1]
    if len(stored) < 2:
        return None

    def score_again() -> list[Scored]:
        samples = [scored.sample for scored in stored]
        return list(map(Scored, samples, lab.score(samples, as_validation)))

    again, subject = score_again(), f"{len(stored)} stored responses"
    then, now = ([scored.scores.total for scored in side] for side in (stored, again))
    # A reward may need whole groups, and fail only on this odd batch. So the run's own last one must agree.
    latest = [scored.merit for scored in responses(lab.archive.latest)]
    if len(finite(now)) < len(now) / 2:
        is_down = as_validation or len(finite(latest)) < len(latest) / 2
        return _broken(f"it gives no score to {len(now) - len(finite(now))} of {subject}") if is_down else None
    if not _differ(then, now, SIGMAS_WHILE_BROKEN if lab.is_holding else SIGMAS):
        return None

    change = f"{subject} scored {average(then):.3g}, and now score {average(now):.3g}"
    changed = Explanation("reward changed", f"the reward has changed: {change}")
    # A penalty beside a dead grader still tells responses apart, so judge the grader alone.
    then, now = ([scored.merit for scored in side] for side in (stored, again))
    if spread(then) and not spread(now):
        if spread(latest):
            return changed if is_resumed or lab.is_holding else None
        return _broken(f"it gives {average(now):.3g} to all of {subject}, which it used to tell apart")
    agreement = correlation(then, now)
    if is_resumed or not agreement < RELATED:
        return changed
    if agreement < -RELATED:
        return _broken(f"it ranks {subject} the wrong way round")
    if correlation(now, [scored.merit for scored in score_again()]) < RELATED:
        return _broken(f"it scores {subject} at random")
    return changed


def _differ(then: list[float], now: list[float], sigmas: float) -> bool:
    has_shifted = abs(Estimate.paired(now, then)).exceeds(LEAST_SHIFT * spread(then), sigmas)
    narrow, wide = sorted(map(spread, (then, now)))
    return has_shifted or wide > RESCALED * narrow + 1e-6 or correlation(then, now) < -2 * RELATED


def _broken(evidence: str) -> Explanation:
    return Explanation("reward broken", f"the reward is broken: {evidence}")
