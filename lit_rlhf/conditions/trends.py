"""Conditions that compare a run with its own history."""

import math
from collections.abc import Sequence
from statistics import median
from typing import Any

from lit_rlhf.conditions.base import MEMORY, Condition, Reading, mean, noise
from lit_rlhf.errors import require_between, require_choice, require_positive

MIN_HISTORY = 5  # readings before a level or a noise is known
NOISE_HISTORY = 50
SIGMAS = 2.5  # standard errors that make a rise clear
WILD = 5.0  # times the standard error that the best score had


class _Trend(Condition):
    """Leaves non-finite values to `NonFinite`, since one would spoil every later comparison."""

    has_baseline = True

    def remember(self, reading: Reading) -> bool:
        return math.isfinite(reading.values.get(self.metric, math.nan)) and super().remember(reading)


class Spike(Condition):
    """The metric's size jumps to a multiple of its recent median, or is not finite.

    The median leaves zeros out, or under a sparse reward every signal would be a spike.

    Args:
        metric: The logged name to watch.
        factor: How many times the median counts as a spike.
        floor: A value below this is never a spike, however calm the run was.
        lookback: How many values the median is taken over.
    """

    def __init__(
        self, metric: str, factor: float = 5.0, *, floor: float = 0.0, lookback: int = 20, **options: Any
    ) -> None:
        super().__init__(metric, **options)
        require_between(1, factor=factor)
        require_between(MIN_HISTORY, MEMORY - 1, lookback=lookback)
        self.factor, self.floor, self.lookback = factor, floor, lookback

    @property
    def threshold(self) -> float:
        """What the last value had to stay under."""
        before = [abs(value) for value in self.values(self.lookback + 1)[:-1] if 0 < abs(value) < math.inf]
        if len(before) < MIN_HISTORY:
            return math.inf
        return max(self.factor * median(before), self.floor)

    def breach(self) -> str | None:
        (value,) = self.values(1)
        if math.isfinite(value) and abs(value) <= self.threshold:
            return None
        return f"{self.metric} spiked to {value:.4g}, where its recent values allow {self.threshold:.4g}"


class _Score(_Trend):
    """Follows a score's moving mean and the best that this has been, with higher always better."""

    def __init__(self, metric: str, mode: str, smooth: int, **options: Any) -> None:
        super().__init__(metric, **options)
        require_choice("mode", mode, ("max", "min"))
        require_between(1, MEMORY - NOISE_HISTORY, smooth=smooth)
        self.sign, self.smooth = (1 if mode == "max" else -1), smooth

    def level(self) -> float | None:
        recent = self.values(self.smooth)
        return self.sign * mean(recent) if len(recent) == self.smooth else None


class Drop(_Score):
    """The score has fallen from its best by more than sampling noise explains.

    The noise is `METRIC_stderr` where that is logged, and the run's own scatter where it is not.
    With `smooth`, it is the larger of the two.

    Args:
        metric: The logged name to watch.
        tolerance: The fall must also exceed this fraction of the best score, and of all that the run gained.
        sigmas: The fall must exceed this many standard errors.
        smooth: Judge the mean of this many values. 20 finds a slow fall under heavy noise.
        mode: `max` if higher is better, `min` if lower is.
    """

    def __init__(
        self,
        metric: str,
        tolerance: float = 0.05,
        *,
        sigmas: float = 3.0,
        smooth: int = 1,
        mode: str = "max",
        **options: Any,
    ) -> None:
        super().__init__(metric, mode, smooth, **options)
        require_between(0, tolerance=tolerance, sigmas=sigmas)
        self.tolerance, self.sigmas = tolerance, sigmas

    @property
    def companions(self) -> tuple[str, ...]:
        return (f"{self.metric}_stderr",)

    @property
    def change(self) -> str:
        best, now = self.sign * self.history[-1]["best"], mean(self.values(self.smooth))
        return f"{self.metric} went from {best:.3g} to {now:.3g}"

    @property
    def has_gained(self) -> bool:
        """Whether the score is above its first level by more than noise."""
        if (level := self.level()) is None:
            return False
        error = max(noise(self.values(NOISE_HISTORY), ignore=1), self._logged_error())
        return level - self.history[-1]["first"] > SIGMAS * error * math.sqrt(2 / self.smooth)

    def remember(self, reading: Reading) -> bool:
        if not super().remember(reading):
            return False
        row = self.history[-1]
        row["error"] = reading.values.get(self.companions[0], -1.0)
        if (level := self.level()) is None:
            return False
        row |= {"first": self.carried("first", level), "count": self.carried("count", 0) + 1}
        error = self._logged_error()
        held = min(level, self.sign * median(self.values(self.smooth)))  # one lucky batch sets no record
        # Nor does a spell of wild scores, whose error would hide every later fall.
        doubt = self.sigmas * max(error - WILD * max(self.carried("best_error", -1.0), 0.0), 0.0)
        if held - doubt > self.carried("best", -math.inf):
            # The scatter around the best stays with it: a later run of zeros has none.
            # Between the first two validations lies much of a run's gain, which is no noise.
            values = self.values(NOISE_HISTORY)
            scatter = noise(values[1:] if self.smooth == 1 else values)
            row |= {"best": held, "best_error": error, "best_scatter": scatter, "best_count": row["count"]}
        else:
            row |= {key: self.carried(key, 0.0) for key in ("best", "best_error", "best_scatter", "best_count")}
        return True

    def breach(self) -> str | None:
        row, level = self.history[-1], self.level()
        assert level is not None
        if (fall := row["best"] - level) <= self.tolerance * max(abs(row["best"]), row["best"] - row["first"]):
            return None
        logged = self._logged_error()
        error = math.hypot(logged, max(row["best_error"], 0.0)) if logged >= 0 else 0.0
        if logged < 0 or self.smooth > 1:
            # Without the readings under judgement and the largest step, or a fall would pass for noise.
            before = self.values(NOISE_HISTORY + self.smooth)[: -self.smooth]
            if len(before) < MIN_HISTORY:
                return None
            scatter = max(noise(before, ignore=1), row["best_scatter"])
            error = max(error, scatter * math.sqrt(2) * (1 + 3 / len(before)))  # few readings may understate it
        # The best of n noisy readings is itself too high, by about √(2 ln n) of its own error.
        luck = math.sqrt(math.log(max(row["best_count"] / self.smooth - 1, 1)))
        allowed = (self.sigmas + luck) * error / math.sqrt(self.smooth)
        if fall <= allowed:
            return None
        return (
            f"{self.metric} is {self.sign * level:.4g} against a best of {self.sign * row['best']:.4g}, "
            f"where noise explains {allowed:.2g}"
        )

    def _logged_error(self) -> float:
        """One reading's, among those under judgement. Negative where none is logged."""
        errors = [error for error in self.values(self.smooth, "error") if error >= 0]
        return math.sqrt(mean([error * error for error in errors])) if errors else -1.0


class Plateau(_Score):
    """The score has not improved for a while.

    Args:
        metric: The logged name to watch.
        readings: How many values may pass without a new best.
        min_gain: A new best must beat the old one by more than this.
        smooth: Judge the mean of this many values.
        mode: `max` if higher is better, `min` if lower is.
    """

    means_harm = False

    def __init__(
        self,
        metric: str,
        readings: int = 5,
        *,
        min_gain: float = 0.0,
        smooth: int = 1,
        mode: str = "max",
        **options: Any,
    ) -> None:
        super().__init__(metric, mode, smooth, **options)
        require_positive(readings=readings)
        require_between(0, min_gain=min_gain)
        self.readings, self.min_gain = readings, min_gain

    def remember(self, reading: Reading) -> bool:
        if not super().remember(reading) or (level := self.level()) is None:
            return False
        best = self.carried("best", -math.inf)
        stale = {"best": best, "since": self.carried("since", 0) + 1}
        self.history[-1] |= {"best": level, "since": 0} if level > best + self.min_gain else stale
        return True

    def breach(self) -> str | None:
        row = self.history[-1]
        if row["since"] < self.readings:
            return None
        return f"{self.metric} has not improved on {self.sign * row['best']:.4g} in {row['since']:.0f} readings"


class Swing(_Trend):
    """The metric differs from its last value by a fraction of that value. Unlike `Drop`, it does not allow for noise.

    Args:
        metric: The logged name to watch.
        share: That fraction: 0.05 is five per cent.
        direction: `down`, `up` or `either`.
    """

    def __init__(self, metric: str, share: float = 0.05, direction: str = "down", **options: Any) -> None:
        super().__init__(metric, **options)
        require_positive(share=share)
        require_choice("direction", direction, ("down", "up", "either"))
        self.share, self.direction = share, direction

    def breach(self) -> str | None:
        before, now = self.values(2)[0], self.values(1)[0]
        change = {"down": before - now, "up": now - before, "either": abs(now - before)}[self.direction]
        if change <= self.share * abs(before):
            return None
        return f"{self.metric} went from {before:.4g} to {now:.4g}, by more than {self.share:.0%}"


def rises(values: Sequence[float], least: float = 0.0) -> bool:
    """Whether the last third lies above the start by more than noise, and by more than `least`."""
    if len(values) < 4:
        return False
    scatter = noise(values) * (1 + 2 / len(values))  # few readings may understate it
    third = len(values) // 3
    end = mean(values[-third:])
    # A short start shows a quick rise, and a long one a slow rise.
    return any(
        end - mean(values[:head]) > max(SIGMAS * scatter * math.sqrt(1 / head + 1 / third), least, 1e-9)
        for head in (1, min(third, MIN_HISTORY), third)
    )
