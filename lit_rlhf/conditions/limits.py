"""Conditions with a fixed limit."""

import math
from typing import Any

from lit_rlhf.conditions.base import MEMORY, Condition, mean
from lit_rlhf.errors import require_between


class _Limit(Condition):
    """Compares a metric with a number.

    Args:
        metric: The logged name to watch.
        limit: The threshold.
        smooth: Judge the mean of this many values.
    """

    def __init__(self, metric: str, limit: float, smooth: int = 1, **options: Any) -> None:
        super().__init__(metric, **options)
        require_between(1, MEMORY, smooth=smooth)
        self.limit, self.smooth = limit, smooth


class Above(_Limit):
    """The metric is above a limit. NaN counts as above, since that is how a loss usually overflows."""

    def breach(self) -> str | None:
        value = mean(self.values(self.smooth))
        return None if value <= self.limit else f"{self.metric} is {value:.4g}, above {self.limit:g}"


class Below(_Limit):
    """The metric is below a limit."""

    def breach(self) -> str | None:
        value = mean(self.values(self.smooth))
        return f"{self.metric} is {value:.4g}, below {self.limit:g}" if value < self.limit else None


class NonFinite(Condition):
    """The metric is NaN or infinite."""

    def breach(self) -> str | None:
        (value,) = self.values(1)
        return None if math.isfinite(value) else f"{self.metric} is {value}"
