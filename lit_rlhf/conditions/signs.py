"""The early signs of a dying run. Each needs only metrics that every trainer logs, and no reference."""

import math
from abc import abstractmethod
from itertools import pairwise
from statistics import median, quantiles
from typing import Any

from lit_rlhf.conditions.base import MEMORY, Condition, Reading
from lit_rlhf.conditions.metric_names import ENGINE_KL, ENGINE_LIMIT, ENTROPY, GRAD_NORM, KL, LENGTH, TRUNCATED
from lit_rlhf.conditions.score_trend import ScoreTrend
from lit_rlhf.conditions.trends import MIN_HISTORY, NOISE_HISTORY
from lit_rlhf.errors import require_between, require_positive
from lit_rlhf.events import Baseline

LARGE_RISE = 2.0  # nats; from a high start, entropy has no room to triple
EMPTY = 1.5  # tokens, of which one is the stop token
PINNED = 0.99  # of the greatest mean length so far
VANISHED = 1e-3  # of the usual gradient norm; a KL penalty alone leaves about this much


class _Sign(Condition):
    """Follows a metric's moving median, which no single batch can move, and the lowest and highest it has been.

    Args:
        metric: The logged name to watch.
        smooth: Judge the median of this many values, so that no single batch triggers it.
        optional: Whether the metric may be absent from the run.
    """

    has_baseline = is_early_sign = True

    def __init__(self, metric: str, smooth: int = 5, optional: bool = True, **options: Any) -> None:
        super().__init__(metric, optional=optional, **options)
        require_between(1, MEMORY - NOISE_HISTORY, smooth=smooth)
        self.smooth = smooth

    def remember(self, reading: Reading) -> bool:
        if not math.isfinite(reading.values.get(self.metric, math.nan)) or not super().remember(reading):
            return False
        if len(recent := self.values(self.smooth)) < self.smooth:
            return False
        level = median(recent)
        low, high = min(self.carried("low", level), level), max(self.carried("high", level), level)
        self.history[-1] |= {"level": level, "low": low, "high": high}
        return True

    def breach(self) -> str | None:
        row = self.history[-1]
        return self.judge(row["level"], row["low"], row["high"])

    @abstractmethod
    def judge(self, level: float, low: float, high: float) -> str | None: ...


class _SignBesideScore(_Sign):
    """A change that is learning while the score rises, and harm when it does not."""

    def __init__(self, metric: str, smooth: int = 5, **options: Any) -> None:
        super().__init__(metric, smooth, **options)
        self.score = ScoreTrend()

    @property
    def companions(self) -> tuple[str, ...]:
        return self.score.metrics

    def remember(self, reading: Reading) -> bool:
        self.score.update(reading)
        return super().remember(reading)

    def forget_after(self, step: int) -> None:
        super().forget_after(step)
        self.score.forget_after(step)

    def restart(self, baseline: Baseline) -> None:
        super().restart(baseline)
        self.score.restart(baseline)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"score": self.score.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.score.load_state_dict(state["score"])


class EntropyBlowup(_Sign):
    """Entropy has risen far above its low: the policy is on its way to random text.

    Args:
        metric: The logged entropy, in nats per token.
        factor: How many times its low it may reach. A rise of 2 nats is always too much.
        floor: An entropy below this is no blow-up, however low it was: a policy may rightly begin to explore.
    """

    def __init__(self, metric: str = ENTROPY, *, factor: float = 3.0, floor: float = 1.5, **options: Any) -> None:
        super().__init__(metric, **options)
        require_between(1, factor=factor)
        require_between(0, floor=floor)
        self.factor, self.floor = factor, floor

    @property
    def is_wary(self) -> bool:
        row = self.history[-1] if self.history else {}
        return "level" in row and row["level"] > (row["low"] + self._limit(row["low"])) / 2

    def judge(self, level: float, low: float, high: float) -> str | None:
        if level <= self._limit(low):
            return None
        return f"entropy blew up: {self.metric} went from {low:.3g} to {level:.3g}"

    def _limit(self, low: float) -> float:
        return max(min(self.factor * low, low + LARGE_RISE), self.floor)


class LengthCollapse(_SignBesideScore):
    """Responses are empty, or have shrunk far at the score's cost. A policy may rightly learn to be brief.

    Args:
        metric: The logged mean length, in tokens.
        factor: How many times shorter than at their longest they may get while the score falls.
        far_factor: How many times shorter they may get while the score has merely not risen.
        smooth: Judge the median of this many values, so that no single batch triggers it.
    """

    def __init__(
        self, metric: str = LENGTH, *, factor: float = 3.0, far_factor: float = 8.0, smooth: int = 3, **options: Any
    ) -> None:
        super().__init__(metric, smooth, **options)
        require_between(1, factor=factor, far_factor=far_factor)
        self.factor, self.far_factor = factor, far_factor

    def judge(self, level: float, low: float, high: float) -> str | None:
        change = f"responses shrank: {self.metric} went from {high:.4g} to {level:.4g}"
        if level < EMPTY <= high / 2:
            return change
        if level * min(self.factor, self.far_factor) >= high:
            return None
        # With few prompts in a batch, the longest batches were long by luck, and the shortest are short by it.
        logarithms = [math.log(max(length, 1.0)) for length in self.values(NOISE_HISTORY)]
        shrunk = high / max(level, 1.0) * math.exp(-3 * median(abs(b - a) for a, b in pairwise(logarithms)))
        if shrunk > self.factor and self.score.fall:
            return f"{change} while {self.score.fall}"
        return change if shrunk > self.far_factor and not self.score.has_risen else None


class LengthRunaway(_SignBesideScore):
    """Responses have grown by half and into the length limit, and the score has not gained by it.

    If the score has merely not risen, nine tenths must be truncated. A limit that was tight from the start does not
    count.

    Args:
        metric: The logged mean length. Without response/truncated, one that stays at its greatest shows the limit.
        truncated: The fraction of responses that may be truncated while the score falls.
    """

    def __init__(self, metric: str = LENGTH, *, truncated: float = 0.5, **options: Any) -> None:
        super().__init__(metric, **options)
        require_between(0, 1, truncated=truncated)
        self.truncated = truncated

    @property
    def companions(self) -> tuple[str, ...]:
        return (*super().companions, TRUNCATED)

    def remember(self, reading: Reading) -> bool:
        if not super().remember(reading):
            return False
        if (cut := reading.values.get(TRUNCATED)) is None:
            cut = float(min(self.values(self.smooth)) >= PINNED * max(self.values()))
        self.history[-1]["cut"] = cut
        return True

    def judge(self, level: float, low: float, high: float) -> str | None:
        cut = median(self.values(self.smooth, "cut"))
        if level < 1.5 * low or cut <= self.truncated:  # a limit that was tight from the start is no runaway
            return None
        change = f"responses grew into the length limit: {self.metric} went from {low:.4g} to {level:.4g}"
        if self.score.fall:
            return f"{change} while {self.score.fall}"
        return change if cut > 0.9 and not self.score.has_risen else None


class GradientClimb(_SignBesideScore):
    """The gradient norm has climbed and stays up, at twice its earlier high. `GradientGuard` handles a single spike.

    It does not fire while the score is rising, as when a sparse reward begins to pay.

    Args:
        metric: The logged norm.
        factor: How many times its usual size, over the 50 values before, it may reach.
    """

    def __init__(self, metric: str = GRAD_NORM, *, factor: float = 5.0, **options: Any) -> None:
        super().__init__(metric, **options)
        require_between(1, factor=factor)
        self.factor = factor

    def judge(self, level: float, low: float, high: float) -> str | None:
        before = [value for value in self.values(NOISE_HISTORY + self.smooth)[: -self.smooth] if value > 0]
        earlier_highs = self.values(4 * self.smooth, "high")
        if len(before) < 2 * MIN_HISTORY or level <= self.factor * median(before):
            return None
        # Under a grader, batches of flat groups have next to no gradient, and a run of others is no climb.
        # Nor is it where a sparse reward has just begun to pay.
        if level <= 2 * max(quantiles(before)[-1], earlier_highs[0]) or self.score.is_rising:
            return None
        return f"the gradient norm climbed: {self.metric} went from {median(before):.3g} to {level:.3g}"


class DeadGradient(_SignBesideScore):
    """A run that had a gradient has none left, and not because it has solved its task.

    Args:
        metric: The logged norm.
        readings: How many values in a row must be next to 0.
    """

    is_early_sign = False  # it may as well be the reward's doing, or the prompts'

    def __init__(self, metric: str = GRAD_NORM, *, readings: int = 10, **options: Any) -> None:
        super().__init__(metric, **options)
        require_between(1, NOISE_HISTORY, readings=readings)
        self.readings = readings

    def judge(self, level: float, low: float, high: float) -> str | None:
        recent = self.values(self.readings)
        if not high or len(recent) < self.readings or max(recent) > VANISHED * high:
            return None
        values = self.values()
        while values and values[-1] <= VANISHED * high:
            values.pop()
        # Under a sparse reward, long spells without a gradient are usual.
        was_steady = not values or median(values) > VANISHED * high
        if self.score.fall or (was_steady and not self.score.has_risen):
            return f"no gradient is left: {self.metric} was {high:.3g}, and is {level:.3g} after {self.readings} steps"
        return None


class SamplerDrift(_Sign):
    """The mismatch between sampler and trainer has grown far beyond what it was.

    It does not fire again if a rollback has not closed the gap.

    Args:
        metric: The logged KL between the two.
        factor: How many times its low it may reach.
        floor: A gap below this is no drift, as precision and stale rollouts explain it.
    """

    def __init__(self, metric: str = ENGINE_KL, *, factor: float = 10.0, floor: float = 0.05, **options: Any) -> None:
        super().__init__(metric, **options)
        require_between(1, factor=factor)
        require_positive(floor=floor)
        self.factor, self.floor = factor, floor

    def judge(self, level: float, low: float, high: float) -> str | None:
        if level <= max(self.factor * low, self.floor):
            return None
        return f"the sampler drifted from the trainer: {self.metric} went from {low:.2g} to {level:.2g}"

    def forget_after(self, step: int) -> None:
        """It measures the low anew. A gap that going back did not close is the sampler's, and not the weights'."""
        super().forget_after(-1 if self.breaches else step)


class NegativeKL(_Sign):
    """The KL to the reference stays below 0, which it cannot if the responses come from the policy.

    It shows a sampler's drift in a log that has no kl/engine. It stays silent where kl/engine is logged and is small or
    within its limit, since top-p and top-k can make this KL negative too.

    Args:
        metric: The logged KL.
        limit: How far below 0 noise may take it.
    """

    def __init__(self, metric: str = KL, *, limit: float = 0.1, **options: Any) -> None:
        super().__init__(metric, **options)
        require_positive(limit=limit)
        self.limit = limit

    @property
    def companions(self) -> tuple[str, ...]:
        return (ENGINE_KL, ENGINE_LIMIT)

    def remember(self, reading: Reading) -> bool:
        allowed = max(self.limit / 10, reading.values.get(ENGINE_LIMIT, 0.0))  # the trainer corrects that much
        return not reading.values.get(ENGINE_KL, math.inf) < allowed and super().remember(reading)

    def judge(self, level: float, low: float, high: float) -> str | None:
        if level >= -self.limit or max(self.values(self.smooth)) >= 0:
            return None
        return f"the sampler drifted from the trainer: {self.metric} is {level:.2g}, which no KL can be"
