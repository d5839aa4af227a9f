"""Means with their standard errors. Missing scores are left out."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import StatisticsError, fmean, pstdev
from statistics import correlation as pearson


@dataclass(frozen=True)
class Estimate:
    """NaN where there is nothing to go by, so that every comparison is false."""

    mean: float
    error: float

    @classmethod
    def of(cls, values: Iterable[float]) -> "Estimate":
        known = finite(values)
        return cls(average(known), spread(known) / math.sqrt(len(known) - 1) if known[1:] else math.nan)

    @classmethod
    def paired(cls, first: Sequence[float], second: Sequence[float]) -> "Estimate":
        """By how much `first` exceeds `second`, whose values belong to the same prompts or responses."""
        return cls.of(one - other for one, other in zip(first, second, strict=True))

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.mean - other.mean, math.hypot(self.error, other.error))

    def __abs__(self) -> "Estimate":
        return Estimate(abs(self.mean), self.error)

    def exceeds(self, least: float, sigmas: float) -> bool:
        """Whether it is large enough to matter, and too large for chance."""
        return self.mean > max(least, 1e-9) and self.mean > sigmas * self.error


def finite(values: Iterable[float]) -> list[float]:
    return [value for value in values if math.isfinite(value)]


def average(values: Iterable[float]) -> float:
    return fmean(finite(values) or [math.nan])


def spread(values: Iterable[float]) -> float:
    return pstdev(finite(values) or [0.0])


def correlation(first: Sequence[float], second: Sequence[float]) -> float:
    """NaN if either side is constant."""
    pairs = [pair for pair in zip(first, second, strict=True) if math.isfinite(sum(pair))]
    try:
        return pearson([one for one, _ in pairs], [other for _, other in pairs])
    except StatisticsError:
        return math.nan
