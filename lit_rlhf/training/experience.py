"""What the updates of an iteration know of each token."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from lit_rlhf.algorithms.masked import Share, response_weights
from lit_rlhf.models.head import TokenStats
from lit_rlhf.rollout import Rollout


@dataclass(frozen=True)
class Experience:
    """Columns [N] of the batch; or, as the runner hands them to a loss, a micro-batch's [rows, T]."""

    mask: Tensor  # the loss mask, less the responses that are masked or have no score
    advantages: Tensor
    engine_logprobs: Tensor  # verl's rollout_log_probs
    ref_logprobs: Tensor | None = None
    anchor_logprobs: Tensor | None = None
    values: Tensor | None = None
    returns: Tensor | None = None
    reward_kl_penalty: Tensor | None = None  # coefficient × KL, where it was taken off the reward
    # Under the weights that the iteration began with:
    old_logprobs: Tensor | None = None
    old_entropy: Tensor | None = None
    sampler_logprobs: Tensor | None = None  # old_logprobs, renormalised under top-k and top-p
    # In one mini-batch:
    share_of_loss: Tensor | None = None
    share_of_tokens: Tensor | None = None

    def with_old_policy(self, stats: TokenStats) -> Self:
        old = TokenStats(*(stat.detach() for stat in stats))
        return replace(self, old_logprobs=old.logprobs, old_entropy=old.entropy, sampler_logprobs=old.sampler_logprobs)

    def weighed(self, rollout: Rollout, rows: list[int], aggregation: str) -> Self:
        """For the mini-batch of `rows`. What it says of other rows' tokens is 0."""
        counts = torch.zeros(len(rollout))
        counts[rows] = rollout.learning_tokens[rows].float()
        length = rollout.max_new_tokens or max(rollout.batch.lengths)
        of_loss, of_tokens = (
            rollout.batch.spread(response_weights(counts, way, length)) * self.mask
            for way in (aggregation, "token-mean")
        )
        return replace(self, share_of_loss=of_loss, share_of_tokens=of_tokens)

    @property
    def share(self) -> Share:
        assert self.share_of_loss is not None and self.share_of_tokens is not None
        return Share(self.share_of_loss, self.share_of_tokens)
