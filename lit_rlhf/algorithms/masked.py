"""Statistics over the real tokens of a padded batch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lit_rlhf.errors import require_choice

AGGREGATIONS = ("token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
WHITENING_FLOOR = 1e-8  # added to the variance


def masked(values: Tensor, mask: Tensor) -> Tensor:
    """Zero outside the mask. Unlike a product, this also removes NaN and infinity."""
    return torch.where(mask, values, 0.0)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return masked(values, mask).sum() / mask.sum().clamp(min=1)


def response_means(values: Tensor, mask: Tensor) -> Tensor:
    """[B, T] -> [B, 1]"""
    return masked(values, mask).sum(-1, keepdim=True) / mask.sum(-1, keepdim=True).clamp(min=1)


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    """Zero mean and unit (unbiased) variance over the mask. [B, T] -> [B, T]"""
    # Measured from one of its own values, a constant batch gives exact zeros, not amplified rounding.
    shifted = values - values.flatten()[mask.flatten().int().argmax()]
    centred = masked(shifted - masked_mean(shifted, mask), mask)
    variance = centred.square().sum() / (mask.sum() - 1).clamp(min=1)
    return centred * torch.rsqrt(variance + WHITENING_FLOOR)


def response_weights(counts: Tensor, aggregation: str, length: int) -> Tensor:
    """The share of a mini-batch's loss that each token of a response has, from their counts of tokens. [B] -> [B]

    The loss is the weighted sum of token losses. Since the weights are fixed before the mini-batch
    is cut up, no split over micro-batches or ranks can change the gradient. `length` is Dr. GRPO's
    constant: the longest response allowed.
    """
    require_choice("loss_aggregation", aggregation, AGGREGATIONS)
    counted = (counts > 0).to(counts.dtype)
    if aggregation == "token-mean":
        return counted / counts.sum().clamp(min=1)
    weights = counted / counted.sum().clamp(min=1)
    if aggregation == "seq-mean-token-mean":
        return weights / counts.clamp(min=1)
    if aggregation == "seq-mean-token-sum-norm":
        return weights / length
    return weights


def token_weights(mask: Tensor, aggregation: str, dtype: torch.dtype, length: int | None = None) -> Tensor:
    """The same for each token of a padded batch. `length` is T by default. [B, T] -> [B, T]"""
    return mask * response_weights(mask.sum(-1).to(dtype), aggregation, length or mask.shape[-1])[..., None]


@dataclass(frozen=True)
class Share:
    """How much each token counts in a mini-batch. Both are [B, T], or flat."""

    of_loss: Tensor
    of_tokens: Tensor

    def __getitem__(self, rows: Tensor | slice) -> "Share":
        return Share(self.of_loss[rows], self.of_tokens[rows])
