"""Corrections for a sampler that differs from the trainer: a weight for each token's policy loss."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lit_rlhf.algorithms.kl import MAX_EXPONENT
from lit_rlhf.algorithms.masked import masked, response_means
from lit_rlhf.errors import UsageError, require_between, require_choice, require_positive

Bounds = tuple[float, float]


@dataclass(frozen=True)
class Correction:
    """ρ is a token's probability in the trainer over that in the sampler. The fields are `RLHFModule`'s options."""

    importance_cap: float | None = None
    importance_level: str = "token"
    importance_bounds: Bounds | None = None
    geometric_bounds: Bounds | None = None
    max_response_kl: float | None = None
    off_policy_threshold: float | None = None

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
            kept = kept & _within(response_means(log_rho, mask).exp(), self.geometric_bounds)
        if self.max_response_kl is not None:  # k3 without its usual cap, so that one wild token rejects a long response
            kept = kept & (response_means(log_rho.expm1() - log_rho, mask) <= self.max_response_kl)
        return kept


def _within(values: Tensor, bounds: Bounds) -> Tensor:
    return (bounds[0] <= values) & (values <= bounds[1])


def _require_around_one(option: str, bounds: Bounds | None) -> None:
    if bounds is not None and not (len(bounds) == 2 and 0 <= bounds[0] < 1 < bounds[1]):
        raise UsageError(f"{option} must be [low, high], with 0 ≤ low < 1 < high, not {list(bounds)}.")
