"""Conditions that need several metrics to agree before they call a policy ruined."""

import math
from collections.abc import Collection
from statistics import median
from typing import Any

from lit_rlhf.conditions.base import Condition, Reading, Row, mean, noise
from lit_rlhf.conditions.metric_names import (
    DIVERSITY,
    ENTROPY,
    KL,
    LENGTH,
    LEVELS,
    RESPONSES,
    TASK_LEVELS,
    TRUTHS,
    VALIDATION,
)
from lit_rlhf.conditions.trends import MIN_HISTORY, NOISE_HISTORY, Drop
from lit_rlhf.errors import require_between, require_positive
from lit_rlhf.events import Baseline

# What it keeps of each step, beside the score.
SIGNS = (KL, ENTROPY, LEVELS, TASK_LEVELS, RESPONSES, TRUTHS, DIVERSITY, LENGTH)
SMOOTH = 3
SURPRISE = "the reference's loss on the responses"  # entropy plus KL
GRADER_LEVELS = 4  # right or wrong, and perhaps well formed or not
CREDIT_LEVELS = 16
EXTREME_KL = 2.0  # nats a token, which no healthy run of a large model was seen to near
SEVERE_LOSS, SEVERE_DRIFT = 2.5, 0.2  # times `diversity_loss`, which needs only this share of `drift`


def is_graded(row: Row) -> bool:
    """Whether the reward gives right or wrong; or partial credit, as scores that often tie on a ground truth do."""
    partial_credit = min(row.get(RESPONSES, 0) / 2, CREDIT_LEVELS) if row.get(TRUTHS, 0) > 0.5 else 0
    return row.get(TASK_LEVELS, row.get(LEVELS, math.inf)) <= max(GRADER_LEVELS, partial_credit)


class Collapse(Condition):
    """The policy has drifted far from its start, and its diversity, fluency, length or validation score has gone wrong.

    It needs both, since a policy that learns a verifiable task rightly drifts. The symptom is lost diversity, or a
    `Drop` in val/score. With a reference it is also shorter responses, longer ones where prompts have no ground truth,
    or a rise in the reference's loss on them, which is actor/entropy plus kl/ref. If a quarter of the diversity is
    lost, a fifth of the drift is enough.

    Under a grader responses rightly grow alike, so only validation counts. A reward is taken for a grader while no
    batch has had more than four distinct scores; or, if the prompts have ground truths, more than 16, or half as many
    as responses. So a judge that gives marks out of 10 on such prompts passes for one. Penalties and bonuses do not
    count towards those scores. Another trainer's log does not show its kind of reward, so there only the reference's
    loss counts, with a kl/ref above 2.

    It misses a hack that keeps diversity, fluency and length, or that beats a grader, unless validation shows it. It
    raises a false alarm where scores seldom tie and the policy drifts far to find the one right answer; raise `drift`
    there.

    Args:
        metric: The training score.
        drift: The kl/ref that counts as far. With no reference, the entropy lost, in nats or as a fraction.
        diversity_loss: The fraction of response/distinct_2 that may be lost.
        length_factor: How many times longer or shorter the responses may get.
        surprise: By how much the reference's loss on the responses may rise, in nats per token; null for no limit.
    """

    name = "collapse"
    has_baseline = is_early_sign = True

    def __init__(
        self,
        metric: str = "reward/score",
        *,
        drift: float = 0.5,
        diversity_loss: float = 0.1,
        length_factor: float = 2.0,
        surprise: float | None = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(metric, **options)
        require_positive(drift=drift, surprise=surprise)
        require_between(0, 1, diversity_loss=diversity_loss)
        require_between(1, length_factor=length_factor)
        self.drift, self.diversity_loss, self.length_factor = drift, diversity_loss, length_factor
        self.surprise = surprise or math.inf
        self.opening: list[Row] = []  # the run's first readings, which outlive the history
        self.validation = Drop(VALIDATION)

    @property
    def companions(self) -> tuple[str, ...]:
        return (*SIGNS, VALIDATION, *self.validation.companions)

    def blind_spot(self, logged: Collection[str]) -> str | None:
        if KL not in logged and ENTROPY not in logged:
            return f"{self.name}, as the run has neither {KL} nor {ENTROPY}"
        return None if DIVERSITY in logged else f"lost diversity, as the run lacks {DIVERSITY}"

    def remember(self, reading: Reading) -> bool:
        self.validation.update(reading)
        names = (self.metric, *SIGNS)
        row = {name: reading.values[name] for name in names if math.isfinite(reading.values.get(name, math.nan))}
        if self.metric not in row:
            return False
        for name in row.keys() & {LEVELS, TASK_LEVELS}:  # the most so far: a hacked score may sit at one value too
            row[name] = max([row[name], *self.values(1, name)])
        if KL in row and ENTROPY in row:
            row[SURPRISE] = row[KL] + row[ENTROPY]
        self.history.append(row | {"step": reading.step})
        if (
            not self.opening
            or self._is_opening
            or (len(self.opening) < MIN_HISTORY and self._distance(1)[0] < self.drift / 2)
        ):
            self.opening.append(row)
        return True

    def breach(self) -> str | None:
        distance, evidence = min(self._distance(SMOOTH), self._distance(1))  # it may be on its way back already
        symptom = self._symptom(distance / self.drift)
        if symptom is None:
            return None
        return f"{self.name}: {self._change(self.metric)} while {symptom} and {evidence}"

    def forget_after(self, step: int) -> None:
        super().forget_after(step)
        self.validation.forget_after(step)

    def restart(self, baseline: Baseline) -> None:
        super().restart(baseline)
        self.validation.restart(baseline)
        self.opening = self.opening if self.history else []

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"opening": list(self.opening), "validation": self.validation.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.opening = state["opening"]
        self.validation.load_state_dict(state["validation"])

    @property
    def _is_opening(self) -> bool:
        """Where the first reading had drifted already, as after a new baseline, the first few are the start."""
        return len(self.opening) < MIN_HISTORY and self.opening[0].get(KL, 0) >= self.drift / 2

    def _distance(self, readings: int) -> tuple[float, str]:
        if recent := self.values(readings, KL):
            return mean(recent), f"{KL} is {mean(recent):.3g}"
        if recent := self.values(readings, ENTROPY):
            start = self._start(ENTROPY)  # a tuned model may start with less entropy than `drift`
            return (start - mean(recent)) / min(max(start, 1e-3), 1.0), self._change(ENTROPY)
        return 0.0, ""

    def _symptom(self, drifts: float) -> str | None:
        is_strange = self._now(SURPRISE) > self._start(SURPRISE) + self.surprise and self._is_clear(SURPRISE)
        if self.history[-1].keys().isdisjoint((LEVELS, DIVERSITY)):
            is_extreme = min(self.values(SMOOTH, KL), default=0) > max(EXTREME_KL, self.drift)
            return self._change(SURPRISE) if is_strange and is_extreme and not self._is_opening else None
        if drifts > 1 and self.validation.breaches:
            return self.validation.breach()
        if drifts <= SEVERE_DRIFT or self._is_opening or is_graded(self.history[-1]):
            return None
        allowed_loss = self.diversity_loss * (1 if drifts > 1 else SEVERE_LOSS)
        if self._now(DIVERSITY) < self._start(DIVERSITY) * (1 - allowed_loss) and self._is_clear(DIVERSITY):
            return self._change(DIVERSITY)
        if drifts > 1 and is_strange:
            return self._change(SURPRISE)
        # Not by entropy alone: a model that learns to reason gets surer and longer at once.
        if drifts > 1 and KL in self.history[-1] and self._is_clear(LENGTH):
            start, now = self._start(LENGTH), self._now(LENGTH)
            may_reason = self.history[-1].get(TRUTHS, 0) > 0.5  # towards a right answer, which takes more words
            is_off = start > now * self.length_factor or (now > start * self.length_factor and not may_reason)
            return self._change(LENGTH) if is_off else None
        return None

    def _is_clear(self, name: str) -> bool:
        """Whether the metric has moved from its start by more than three standard errors."""
        before = self.values(NOISE_HISTORY, name)[:-SMOOTH]
        return abs(self._now(name) - self._start(name)) > 3 * noise(before) / math.sqrt(SMOOTH)

    # A metric that is not logged gives NaN, for which every comparison above is false.
    def _start(self, name: str) -> float:
        return median([row[name] for row in self.opening if name in row] or [math.nan])

    def _now(self, name: str) -> float:
        return mean(self.values(SMOOTH, name) or [math.nan])

    def _change(self, name: str) -> str:
        return f"{name} went from {self._start(name):.3g} to {self._now(name):.3g}"


class RewardHacking(Collapse):
    """A `Collapse` in which the training score has risen: the policy found what the reward overrates."""

    name = "reward hacking"

    def breach(self) -> str | None:
        return super().breach() if self._now(self.metric) > self._start(self.metric) else None
