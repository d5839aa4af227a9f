"""Runs an advantage estimator over a rollout whose tokens lie on many ranks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_rlhf.algorithms.advantages import (
    BY_RESPONSE,
    BY_TOKEN,
    WHITENED,
    Episodes,
    critic_targets,
    score_on_last_token,
)
from lit_rlhf.algorithms.masked import WHITENING_FLOOR, masked
from lit_rlhf.errors import UsageError, require_choice, warn
from lit_rlhf.rollout import Rollout
from lit_rlhf.training.moments import Moments


class Estimate(NamedTuple):
    """All [N]."""

    mask: Tensor  # the tokens to learn from
    advantages: Tensor
    returns: Tensor | None  # the critic's targets


@dataclass(frozen=True)
class AdvantageEstimation:
    estimator: Callable[[Episodes], Any]
    gamma: float
    lam: float
    whiten: bool
    critic_lam: float | None = None
    part_weights: Mapping[str, float] | None = None  # by default, the rewards' own

    def __call__(
        self, rollout: Rollout, values: Tensor | None, penalty: Tensor | None, device: torch.device | None = None
    ) -> Estimate:
        """Every rank must call it. `device` is where a user's own estimator gets its tensors."""
        batch, scored = rollout.batch, rollout.learning_tokens > 0
        if not scored.any():
            masking = " that mask_truncated left in" if rollout.scores.isfinite().any() else ""
            warn(f"In an iteration no response got a score{masking}, so nothing was learnt from it.")
        mask = batch.loss_mask & batch.spread(scored)
        rewards = torch.zeros(len(mask), dtype=torch.float64)
        advantages, returns = torch.zeros_like(rewards), None if values is None else torch.zeros(len(mask))

        for block in batch.blocks():
            episodes = self._episodes(rollout, block.rows, block.pad, mask, values, penalty)
            block.write(rewards, episodes.token_rewards)
            if returns is not None:
                block.write(returns, critic_targets(episodes))
            if self.estimator in BY_TOKEN:
                block.write(advantages, self.estimator(episodes))

        if self.estimator in BY_RESPONSE:  # to which a response is as good as one token
            scores, lengths = batch.sums(rewards)[:, None], rollout.learning_tokens
            totals = Episodes(scores, scored[:, None], rollout.group, whiten=False, token_counts=lengths)
            advantages = batch.spread(self.estimator(self._with_parts(totals, rollout))[:, 0])
        elif self.estimator not in BY_TOKEN:
            whole = self._episodes(rollout, slice(None), batch.whole, mask, values, penalty)
            advantages = batch.own_part(self._by_users_estimator(self._with_parts(whole, rollout), device))
        if self.whiten and self.estimator in WHITENED:
            moments = Moments.over_ranks(advantages[mask])
            advantages = (advantages - moments.mean) / (moments.variance + WHITENING_FLOOR) ** 0.5
        return Estimate(mask, masked(advantages, mask).float(), returns)

    def _episodes(
        self,
        rollout: Rollout,
        rows: Tensor | slice,
        pad: Callable[[Tensor], Tensor],
        mask: Tensor,
        values: Tensor | None,
        penalty: Tensor | None,
    ) -> Episodes:
        mask = pad(mask)
        rewards = score_on_last_token(rollout.training_scores[rows], mask)
        if penalty is not None:
            rewards = rewards - masked(pad(penalty), mask)
        values = None if values is None else pad(values)
        greedy = None if rollout.greedy_scores is None else rollout.greedy_scores[rows]
        group = rollout.group[rows]
        return Episodes(
            rewards, mask, group, values, greedy, self.gamma, self.lam, whiten=False, critic_lam=self.critic_lam
        )

    def _with_parts(self, episodes: Episodes, rollout: Rollout) -> Episodes:
        columns, weights = {**rollout.extras, **rollout.parts}, self.part_weights or rollout.part_weights
        if not weights or not episodes.mask.any():  # a reward that is down gives no extra keys
            return episodes
        for name in weights:
            require_choice("A name in gdpo_weights", name, columns)
        parts = torch.stack([columns[name] for name in weights], dim=1)
        return replace(episodes, parts=parts, part_weights=parts.new_tensor(list(weights.values())))

    def _by_users_estimator(self, episodes: Episodes, device: torch.device | None) -> Tensor:
        moved: dict[str, Any] = {name: t.to(device) for name, t in vars(episodes).items() if isinstance(t, Tensor)}
        advantages, shape = self.estimator(replace(episodes, **moved, whiten=self.whiten)), episodes.mask.shape
        if not isinstance(advantages, Tensor) or advantages.shape not in (shape, shape[:1]):
            raise UsageError("advantage must return a tensor with one value for each token or each response.")
        return episodes.spread(advantages.cpu()) if advantages.dim() == 1 else advantages.cpu()
