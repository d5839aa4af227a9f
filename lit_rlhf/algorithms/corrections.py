"""Corrections for a sampler that differs from the trainer: a weight for each token's policy loss."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lit_rlhf.algorithms.kl import MAX_EXPONENT
from lit_rlhf.algorithms.masked import masked, response_means
from lit_rlhf.errors import UsageError, require_between, require_choice, require_positive

Bounds = tuple[float, float]

GEOMETRIC_BOUNDS = (0.99, 1.01)  # SkyRL's, for responses of thousands of tokens
SLACK = 3.0  # nats a response: little to a long one, and more than noise gives a short one
TIGHT_SPAN, TIGHT_CAP = 16, 5.0


@dataclass(frozen=True)
class Correction:
    """ρ is a token's probability in the trainer over that in the sampler. Most fields are `RLHFModule`'s options."""

    importance_cap: float | None = None
    importance_level: str = "token"
    importance_bounds: Bounds | None = None
    geometric_bounds: Bounds | None = None
    max_response_kl: float | None = None
    off_policy_threshold: float | None = None
    slack: float = 0.0  # by which a response's total log ρ may pass the geometric bounds
    span: int = 1  # a token's weight takes in the ρ of so many tokens of its response

    def __post_init__(self) -> None:
        require_choice("importance_level", self.importance_level, ("token", "sequence"))
        require_positive(importance_cap=self.importance_cap, max_response_kl=self.max_response_kl)
        require_between(0, off_policy_threshold=self.off_policy_threshold)
        _require_around_one("importance_bounds", self.importance_bounds)
        _require_around_one("geometric_bounds", self.geometric_bounds)
        if self.importance_level == "sequence" and self.importance_cap is None and self.importance_bounds is None:
            raise UsageError("importance_level: sequence needs an importance_cap or importance_bounds.")

    @property
    def drops(self) -> bool:
        limits = (self.importance_bounds, self.geometric_bounds, self.max_response_kl, self.off_policy_threshold)
        return any(limit is not None for limit in limits)

    def for_stale_batch(self, expected_gap: float) -> "Correction":
        """Truncated importance sampling gains geometric rejection. Any other choice is left as it is."""
        is_plain = self.importance_cap is not None and self.importance_level == "token" and not self.drops
        return self._rejecting(expected_gap) if is_plain else self

    def tightened(self, usual_gap: float) -> "Correction":
        """Token weights leave a bias, since a token's context and its reward come from the sampler too."""
        cap = max(self.importance_cap or 0.0, TIGHT_CAP)
        is_truncated = self.importance_level == "token" and self.importance_bounds is None
        weighing = replace(self, importance_cap=cap, span=TIGHT_SPAN) if is_truncated else self
        return weighing if self.geometric_bounds else weighing._rejecting(usual_gap)

    def _rejecting(self, gap: float) -> "Correction":
        """The mean of log ρ is minus the gap, so bounds that ignored a wide one would drop every long response."""
        low, high = GEOMETRIC_BOUNDS
        return replace(self, geometric_bounds=(low * math.exp(-gap), high), slack=SLACK)

    @torch.no_grad()
    def __call__(self, log_rho: Tensor, log_ratio: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
        """0 for a token that is dropped. `log_ratio` is PPO's: how far the policy has moved since. All [B, T]"""
        weights = self.importance_weights(log_rho, mask) * self.accepted(log_rho, mask)
        if self.off_policy_threshold is None:
            return weights
        is_left_behind = -response_means(log_rho + log_ratio, mask) > self.off_policy_threshold
        return masked(weights, ~(is_left_behind & (advantages < 0)))

    def importance_weights(self, log_rho: Tensor, mask: Tensor) -> Tensor:
        if self.importance_level == "sequence":
            log_rho = masked(log_rho, mask).sum(-1, keepdim=True)
        elif self.span > 1:  # the whole product in a short response, and as little spread in a long one
            others = masked(log_rho, mask).sum(-1, keepdim=True) - log_rho
            log_rho = log_rho + others * (self.span - 1) / (_lengths(mask) - 1).clamp(min=self.span - 1)
        rho = log_rho.clamp(-MAX_EXPONENT, MAX_EXPONENT).exp()
        if self.importance_bounds is not None:
            return masked(rho, mask & _within(rho, self.importance_bounds))
        if self.importance_cap is not None:
            return masked(rho.clamp(max=self.importance_cap), mask)
        return mask.to(rho.dtype)

    def accepted(self, log_rho: Tensor, mask: Tensor) -> Tensor:
        """The mask, less the responses that are rejected whole."""
        log_rho, kept = log_rho.clamp(-MAX_EXPONENT, MAX_EXPONENT), mask
        if self.geometric_bounds is not None:
            (low, high), slack = self.geometric_bounds, (self.slack / _lengths(mask)).exp()
            kept = kept & _within(response_means(log_rho, mask).exp(), (low / slack, high * slack))
        if self.max_response_kl is not None:  # k3 without its usual cap, so that one wild token rejects a long response
            kept = kept & (response_means(log_rho.expm1() - log_rho, mask) <= self.max_response_kl)
        return kept


def _lengths(mask: Tensor) -> Tensor:
    return mask.sum(-1, keepdim=True).clamp(min=1)


def _within(values: Tensor, bounds: Bounds | tuple[Tensor, Tensor]) -> Tensor:
    return (bounds[0] <= values) & (values <= bounds[1])


def _require_around_one(option: str, bounds: Bounds | None) -> None:
    if bounds is not None and not (len(bounds) == 2 and 0 <= bounds[0] < 1 < bounds[1]):
        raise UsageError(f"{option} must be [low, high], with 0 ≤ low < 1 < high, not {list(bounds)}.")
