"""Policy losses, one number for each token, which `Objective` weighs and sums; and the value loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lit_rlhf.algorithms.kl import probability_ratio
from lit_rlhf.algorithms.masked import Share

MAX_SEQUENCE_LOG_RATIO = 10.0


@dataclass(frozen=True)
class Tokens:
    """A micro-batch as a loss sees it. All are [B, T], and zero outside the mask."""

    logprobs: Tensor  # carries the gradient
    old_logprobs: Tensor
    advantages: Tensor
    mask: Tensor
    entropy: Tensor | None = None  # carries the gradient
    ref_logprobs: Tensor | None = None
    anchor_logprobs: Tensor | None = None  # under earlier weights, while a callback holds the policy to them


@dataclass(frozen=True)
class Clip:
    """The ratio is trusted from 1 − low to 1 + high. `dual` caps it where the advantage is negative."""

    low: float = 0.2
    high: float = 0.2
    dual: float | None = None


class TokenLoss(NamedTuple):
    loss: Tensor  # [B, T]
    clipped: Tensor  # [B, T] True where a clip is in force


class Loss(NamedTuple):
    value: Tensor
    metrics: dict[str, Tensor]  # detached, and weighted like the value, so they add up over micro-batches


PolicyLoss = Callable[[Tokens, Clip], TokenLoss | Tensor]


def ppo(tokens: Tokens, clip: Clip) -> TokenLoss:
    return _clipped_surrogate(probability_ratio(tokens.logprobs, tokens.old_logprobs), tokens.advantages, clip)


def gspo(tokens: Tokens, clip: Clip) -> TokenLoss:
    """PPO with one ratio for a whole response: the geometric mean of its tokens' ratios."""
    lengths = tokens.mask.sum(-1, keepdim=True).clamp(min=1)
    mean_log_ratio = (tokens.logprobs - tokens.old_logprobs).sum(-1, keepdim=True) / lengths
    log_ratio = mean_log_ratio.detach() + (tokens.logprobs - tokens.logprobs.detach())
    return _clipped_surrogate(log_ratio.clamp(max=MAX_SEQUENCE_LOG_RATIO).exp(), tokens.advantages, clip)


def cispo(tokens: Tokens, clip: Clip) -> TokenLoss:
    """REINFORCE weighted by the clipped ratio, so that a clipped token still has a gradient."""
    ratio = probability_ratio(tokens.logprobs, tokens.old_logprobs).detach()
    weight = ratio.clamp(1 - clip.low, 1 + clip.high)
    if clip.dual is not None:
        weight = torch.where(tokens.advantages < 0, weight.clamp(max=clip.dual), weight)
    return TokenLoss(-weight * tokens.advantages * tokens.logprobs, weight != ratio)


POLICY_LOSSES: dict[str, PolicyLoss] = {"ppo": ppo, "gspo": gspo, "cispo": cispo}


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float, share: Share) -> Loss:
    """Half the larger of the plain and the clipped squared error. All [B, T]"""
    plain = (values - returns).square()
    held = (values.clamp(old_values - clip, old_values + clip) - returns).square()
    loss = (torch.maximum(plain, held) / 2 * share.of_loss).sum()
    return Loss(loss, {"loss": loss.detach(), "clip_fraction": ((held > plain) * share.of_tokens).sum()})


def _clipped_surrogate(ratio: Tensor, advantages: Tensor, clip: Clip) -> TokenLoss:
    # PPO's pessimistic bound clips the ratio only on the side where moving on would pay.
    bounded = torch.where(advantages >= 0, ratio.clamp(max=1 + clip.high), ratio.clamp(1 - clip.low, clip.dual))
    return TokenLoss(-advantages * bounded, (bounded != ratio) & (advantages != 0))
