"""Statistics of numbers that lie on several ranks. Every rank must call each, and all get the same result."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from lit_rlhf.parallel import ranks


@dataclass(frozen=True)
class Moments:
    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # the sum of squared distances from the mean

    @classmethod
    def over_ranks(cls, values: Tensor) -> Self:
        parts = [part for part in ranks.gather(lambda: cls._of(values.double())) if part.count]
        if not parts:
            return cls()
        count, first = sum(part.count for part in parts), parts[0].mean
        mean = first + sum(part.count * (part.mean - first) for part in parts) / count
        return cls(count, mean, sum(part.squares + part.count * (part.mean - mean) ** 2 for part in parts))

    @classmethod
    def _of(cls, values: Tensor) -> Self:
        if not len(values):
            return cls()
        # Measured from one of their own, equal values give exact zeros, not rounding that whitening would amplify.
        mean = values[0] + (values - values[0]).mean()
        return cls(len(values), float(mean), float((values - mean).square().sum()))

    @property
    def variance(self) -> float:
        return self.squares / max(self.count - 1, 1)

    @property
    def deviation(self) -> float:
        return math.sqrt(self.variance)


def count_distinct(values: Tensor) -> int:
    """Of whole numbers. Equal ones meet on one rank, so no rank holds them all."""
    values, world = values.unique(), ranks.world_size()
    meeting_places = values % world
    outgoing = list(values[meeting_places.argsort()].split(meeting_places.bincount(minlength=world).tolist()))
    sizes = [row[ranks.rank()] for row in ranks.gather(lambda: list(map(len, outgoing)))]
    return int(ranks.sum_over_ranks(torch.tensor(len(ranks.all_to_all(outgoing, sizes).unique()))))
