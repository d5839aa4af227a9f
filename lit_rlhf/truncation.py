"""Top-k and top-p, for the sampler and for the trainer that follows it."""

from dataclasses import dataclass

import torch
from torch import Tensor

NO_TOKEN = -1  # pads a list of kept tokens


@dataclass(frozen=True)
class Truncation:
    top_p: float = 1.0
    top_k: int | None = None

    def __bool__(self) -> bool:
        return self.top_k is not None or self.top_p < 1

    def __call__(self, probs: Tensor) -> Tensor:
        """Zero the tokens that top-k, and then top-p, leave out. [N, vocabulary]"""
        if not self:
            return probs
        ranked, order = probs.topk(min(self.top_k or probs.shape[-1], probs.shape[-1]))
        if self.top_p < 1:
            mass_above = ranked.cumsum(-1) - ranked
            ranked = ranked.masked_fill(mass_above >= self.top_p * ranked.sum(-1, keepdim=True), 0)
        return torch.zeros_like(probs).scatter_(-1, order, ranked)
