"""Policy losses, one number for each token, which `Objective` weighs and sums; and the value loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lit_rlhf.algorithms.kl import probability_ratio
from lit_rlhf.algorithms.masked import Share, masked, response_means

MAX_SEQUENCE_LOG_RATIO = 10.0
SAPO_TAUS = (1.0, 1.05)
_LEAST_PROBABILITY = 1e-8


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
    """The ratio is trusted from 1 − low to 1 + high. `dual` caps it where the advantage is negative.

    DPPO and GMPO take `low` and `high` in units of their own, and SAPO has `taus` in their place.
    """

    low: float = 0.2
    high: float = 0.2
    dual: float | None = None
    taus: tuple[float, float] = SAPO_TAUS  # for positive advantages, and for negative ones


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
    mean_log_ratio = response_means(tokens.logprobs - tokens.old_logprobs, tokens.mask)
    log_ratio = mean_log_ratio.detach() + (tokens.logprobs - tokens.logprobs.detach())
    return _clipped_surrogate(log_ratio.clamp(max=MAX_SEQUENCE_LOG_RATIO).exp(), tokens.advantages, clip)


def cispo(tokens: Tokens, clip: Clip) -> TokenLoss:
    """REINFORCE weighted by the clipped ratio, so that a clipped token still has a gradient."""
    ratio = probability_ratio(tokens.logprobs, tokens.old_logprobs).detach()
    weight = ratio.clamp(1 - clip.low, 1 + clip.high)
    if clip.dual is not None:
        weight = torch.where(tokens.advantages < 0, weight.clamp(max=clip.dual), weight)
    return TokenLoss(-weight * tokens.advantages * tokens.logprobs, weight != ratio)


def sapo(tokens: Tokens, clip: Clip) -> Tensor:
    """A sigmoid in place of the clip. Its slope is PPO's at a ratio of 1, and fades on both sides."""
    ratio = probability_ratio(tokens.logprobs, tokens.old_logprobs)
    tau = torch.full_like(ratio, clip.taus[1]).masked_fill(tokens.advantages > 0, clip.taus[0])
    return -tokens.advantages * 4 / tau * torch.sigmoid(tau * (ratio - 1))


def dppo_tv(tokens: Tokens, clip: Clip) -> TokenLoss:
    """Bounds the change in a token's probability, as a bound on its ratio is tight on rare tokens."""
    return _within_divergence(tokens, clip, (tokens.logprobs.exp() - tokens.old_logprobs.exp()).abs())


def dppo_kl(tokens: Tokens, clip: Clip) -> TokenLoss:
    """Likewise for the KL over two outcomes: this token, or any other."""
    rest, old_rest = (_LEAST_PROBABILITY - each.expm1() for each in (tokens.logprobs, tokens.old_logprobs))
    of_token = tokens.old_logprobs.exp() * (tokens.old_logprobs - tokens.logprobs)
    return _within_divergence(tokens, clip, of_token + old_rest * (old_rest / rest).log())


def gmpo(tokens: Tokens, clip: Clip) -> TokenLoss:
    """The geometric mean of a response's ratios, each clipped in log space, which one outlier hardly moves."""
    log_ratio, advantages = tokens.logprobs - tokens.old_logprobs, tokens.advantages
    bounded = torch.where(advantages > 0, log_ratio.clamp(max=clip.high), log_ratio.clamp(min=-clip.low))
    mean_log_ratio = response_means(masked(bounded, advantages != 0), tokens.mask).detach()
    # The gradient passes through each token's own ratio, so that each keeps its own advantage and importance weight.
    ratio = (mean_log_ratio + (bounded - bounded.detach())).clamp(max=MAX_SEQUENCE_LOG_RATIO).exp()
    return TokenLoss(-advantages * ratio, (bounded != log_ratio) & (advantages != 0))


POLICY_LOSSES: dict[str, PolicyLoss] = {
    loss.__name__: loss for loss in (ppo, gspo, cispo, sapo, dppo_tv, dppo_kl, gmpo)
}


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float, share: Share) -> Loss:
    """Half the larger of the plain and the clipped squared error. All [B, T]"""
    plain = (values - returns).square()
    held = (values.clamp(old_values - clip, old_values + clip) - returns).square()
    loss = (torch.maximum(plain, held) / 2 * share.of_loss).sum()
    return Loss(loss, {"loss": loss.detach(), "clip_fraction": ((held > plain) * share.of_tokens).sum()})


def _within_divergence(tokens: Tokens, clip: Clip, divergence: Tensor) -> TokenLoss:
    # As under PPO, a token that has gone too far may still be pulled back.
    has_risen = (tokens.advantages > 0) & (tokens.logprobs > tokens.old_logprobs) & (divergence > clip.high)
    has_fallen = (tokens.advantages < 0) & (tokens.logprobs < tokens.old_logprobs) & (divergence > clip.low)
    weight = probability_ratio(tokens.logprobs, tokens.old_logprobs).detach()
    if clip.dual is not None:
        weight = weight.clamp(max=clip.dual)
    is_held = has_risen | has_fallen
    return TokenLoss(masked(-weight * tokens.advantages * tokens.logprobs, ~is_held), is_held)


def _clipped_surrogate(ratio: Tensor, advantages: Tensor, clip: Clip) -> TokenLoss:
    # PPO's pessimistic bound clips the ratio only on the side where moving on would pay.
    bounded = torch.where(advantages >= 0, ratio.clamp(max=1 + clip.high), ratio.clamp(1 - clip.low, clip.dual))
    return TokenLoss(-advantages * bounded, (bounded != ratio) & (advantages != 0))
