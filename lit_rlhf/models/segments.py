"""Which tokens of a packed row attend to which, and how."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

Head = tuple[torch.dtype, int]  # an attention head's type and size


class Scoring(NamedTuple):
    """What one layer asks of its attention."""

    scale: float
    window: int | None = None  # how many tokens a query sees, itself included
    cap: float | None = None  # scores saturate at ±cap
    sinks: Tensor | None = None  # [heads] a score that takes its share of the softmax, and has no value


class Segments:
    """A packed row as runs of tokens. The cost of attention then follows the sequences' lengths, not the row's."""

    def __init__(
        self, trees: Sequence[Sequence[int]], flash_heads: Collection[Head] = (), group: ProcessGroup | None = None
    ) -> None:
        """Each tree is the length of a prompt, and then those of the responses that see it."""
        self.flash_heads = flash_heads  # those that flash attention takes on this device
        self.group = group  # the ranks that each hold a part of the row
        self.cache: dict[Any, Any] = {}  # what one layer works out for the others
        self.lengths: list[int] = []
        self.prompts: list[int | None] = []  # the earlier segment that each one sees, besides itself
        for tree in trees:
            # A prompt with one response is a plain sequence.
            lengths = [length for length in ([sum(tree)] if len(tree) <= 2 else tree) if length]
            self.prompts += [len(self.lengths) if branch else None for branch in range(len(lengths))]
            self.lengths += lengths


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Each `range(start, start + length)`, end to end."""
    return np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())
