"""A rollout with all that is computed from it before the first update."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lit_rlhf.algorithms.advantages import Episodes, critic_targets, score_on_last_token
from lit_rlhf.algorithms.masked import masked
from lit_rlhf.errors import UsageError, warn
from lit_rlhf.models.head import TokenStats
from lit_rlhf.rollout import Rollout


@dataclass(frozen=True)
class Experience:
    """Tensors are [B, T]."""

    rollout: Rollout
    mask: Tensor  # the loss mask, less the responses that are masked or have no score
    advantages: Tensor
    old: TokenStats | None  # None until the first update has run, where that update provides them
    ref_logprobs: Tensor | None
    values: Tensor | None
    returns: Tensor | None
    kl_charge: Tensor | None  # coefficient × KL, where it was taken off the reward


@dataclass(frozen=True)
class Credit:
    """How a response's score is shared out among its tokens."""

    estimator: Callable[[Episodes], Any]
    gamma: float
    lam: float
    whiten: bool

    @staticmethod
    def scored(rollout: Rollout) -> Tensor:
        """The loss mask, less the responses that are masked or have no score. [B, T]"""
        scored = rollout.training_scores.isfinite()
        if rollout.greedy_scores is not None:
            scored &= rollout.greedy_scores.isfinite()
        return rollout.loss_mask & scored[:, None]

    def experience(
        self,
        rollout: Rollout,
        old: TokenStats | None,
        ref_logprobs: Tensor | None,
        values: Tensor | None,
        kl_charge: Tensor | None,
    ) -> Experience:
        mask, advantages, returns = self.assign(rollout, values, kl_charge)
        return Experience(rollout, mask, advantages, old, ref_logprobs, values, returns, kl_charge)

    def assign(
        self, rollout: Rollout, values: Tensor | None, penalty: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The mask of tokens to learn from, their advantages, and the critic's targets."""
        mask = self.scored(rollout)
        if not mask.any():
            masking = " that mask_truncated left in" if rollout.scores.isfinite().any() else ""
            warn(f"In an iteration no response got a score{masking}, so nothing was learnt from it.")
        rewards = score_on_last_token(rollout.training_scores, mask)
        if penalty is not None:
            rewards = rewards - masked(penalty, mask)

        episodes = Episodes(
            rewards, mask, rollout.group, values, rollout.greedy_scores, self.gamma, self.lam, self.whiten
        )
        advantages = self.estimator(episodes)
        if not isinstance(advantages, Tensor) or advantages.shape not in (mask.shape, mask.shape[:1]):
            raise UsageError("advantage must return a tensor with one value for each token or each response.")
        if advantages.dim() == 1:
            advantages = episodes.spread(advantages)
        returns = None if values is None else critic_targets(episodes).to(torch.float32)
        return mask, masked(advantages, mask).to(torch.float32), returns
