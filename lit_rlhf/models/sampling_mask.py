"""The tokens that top-k and top-p let the sampler draw from, over which the trainer then normalises too."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lit_rlhf.parallel.transfer import indices
from lit_rlhf.truncation import NO_TOKEN, TopKTopP

_ROWS_AT_ONCE = 128  # ranking takes many times their memory


@dataclass(frozen=True)
class SamplingMask:
    """For N drawn tokens. Where the sampler listed no set, top-k and top-p are applied to the trainer's logits."""

    truncation: TopKTopP
    drawn: Tensor  # [N]
    listed: Tensor | None = None  # [N, width] on the host, padded with NO_TOKEN

    def __getitem__(self, rows: slice) -> "SamplingMask":
        return replace(self, drawn=self.drawn[rows], listed=None if self.listed is None else self.listed[rows])

    def pieces(self, probs: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """A few rows of `probs` [N, vocabulary] at a time, as a copy with zeros outside the mask."""
        for start in range(0, len(probs), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            yield rows, self[rows]._apply(probs[rows])

    def _apply(self, probs: Tensor) -> Tensor:
        ids = self.drawn[:, None]  # it was kept, whatever the trainer's own ranking says
        if self.listed is None:
            return self.truncation(probs).scatter_(-1, ids, probs.gather(-1, ids))
        listed = indices(self.listed, probs.device)
        ids = torch.cat([ids, torch.where(listed == NO_TOKEN, ids, listed)], dim=-1)
        unlisted = indices(np.flatnonzero(self.listed.numpy()[:, 0] == NO_TOKEN), probs.device)
        kept = torch.zeros_like(probs).index_copy_(0, unlisted, self.truncation(probs[unlisted]))
        return kept.scatter_(-1, ids, probs.gather(-1, ids))
