"""Top-k and top-p, for the sampler and for the trainer that follows it."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

NO_TOKEN = -1  # pads a list of kept tokens
# vLLM reports so many log-probs by default. A token at the edge of a wider set has too little mass to matter much.
MOST_LISTED = 20
_WHOLE = 1 - 1e-4  # of the probability, less rounding


@dataclass(frozen=True)
class TopKTopP:
    top_p: float = 1.0
    top_k: int | None = None
    banned: tuple[int, ...] = field(default=(), repr=False)  # tokens that are never drawn: an image's placeholders

    def __bool__(self) -> bool:
        return self.ranks_tokens or bool(self.banned)

    @property
    def ranks_tokens(self) -> bool:
        return self.top_k is not None or self.top_p < 1

    def list_width(self, vocabulary: int) -> int:
        """How many kept tokens a sampler should list for each that it draws. 0 if no set would fit."""
        width = min(self.top_k or vocabulary, vocabulary)
        return min(width, MOST_LISTED) if self.top_p < 1 or (self.ranks_tokens and width <= MOST_LISTED) else 0

    def __call__(self, probs: Tensor) -> Tensor:
        """Zero the banned tokens, and those that top-k, and then top-p, leave out. [N, vocabulary]"""
        if self.banned:
            probs = probs.clone()
            for token in self.banned:
                probs[:, token] = 0
        if not self.ranks_tokens:
            return probs
        ranked, order = probs.topk(min(self.top_k or probs.shape[-1], probs.shape[-1]))
        if self.top_p < 1:
            mass_above = ranked.cumsum(-1) - ranked
            ranked = ranked.masked_fill(mass_above >= self.top_p * ranked.sum(-1, keepdim=True), 0)
        return torch.zeros_like(probs).scatter_(-1, order, ranked)


Truncation = TopKTopP  # the name that it was released under


def list_kept(ids: Tensor, probs: Tensor) -> Tensor:
    """From the likeliest tokens and their renormalised probabilities. A wider set stays unlisted. [N, width]"""
    return ids.masked_fill((probs == 0) | (probs.sum(-1, keepdim=True) < _WHOLE), NO_TOKEN).int()


def unlisted(tokens: int, width: int) -> Tensor:
    return torch.full((tokens, width), NO_TOKEN, dtype=torch.int32)
