"""Advantage estimators: each maps an iteration's `Episodes` to one advantage for each token."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from lit_rlhf.algorithms.masked import masked, whiten


@dataclass(frozen=True)
class Episodes:
    """All of an iteration's responses, from every rank. A row with an empty mask has no score."""

    token_rewards: Tensor  # [B, T] the score on the last token, less any KL penalty on each
    mask: Tensor  # [B, T]
    group: Tensor  # [B] which prompt each row answers
    values: Tensor | None = None  # [B, T] where there is a critic
    greedy_scores: Tensor | None = None  # [B] for ReMax
    gamma: float = 1.0
    lam: float = 1.0
    whiten: bool = True
    critic_lam: float | None = None  # for the critic's targets, where it is not `lam`
    parts: Tensor | None = None  # [B, K] each reward's own score, and NaN where it gave none
    part_weights: Tensor | None = None  # [K]
    token_counts: Tensor | None = None  # [B] where one column stands for a whole response

    @property
    def lengths(self) -> Tensor:
        """[B]"""
        return self.mask.sum(-1) if self.token_counts is None else self.token_counts

    @property
    def scores(self) -> Tensor:
        """Each response's total reward. [B]"""
        return masked(self.token_rewards, self.mask).sum(-1)

    def spread(self, per_response: Tensor) -> Tensor:
        """Give every token its response's value. [B] -> [B, T]"""
        return masked(per_response[:, None], self.mask)

    def whitened(self, advantages: Tensor) -> Tensor:
        return whiten(advantages, self.mask) if self.whiten else advantages


def score_on_last_token(scores: Tensor, mask: Tensor) -> Tensor:
    """[B], [B, T] -> [B, T]"""
    is_last = mask & (mask.cumsum(-1) == mask.sum(-1, keepdim=True))
    return masked(scores[:, None], is_last)


def lambda_returns(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """TD(λ) returns. Masked tokens are stepped over, not treated as ends. All [B, T]"""
    # What lies ahead of t is gain[t] + decay[t] × what lies ahead of t + 1. Each round doubles the reach of both.
    gain = masked(lam * rewards + (1 - lam) * values, mask)
    decay, reach = torch.ones_like(gain).masked_fill(mask, gamma * lam), 1
    while reach < gain.shape[1]:
        gain, decay = gain + decay * _from_ahead(gain, reach), decay * _from_ahead(decay, reach)
        reach *= 2
    return masked(rewards + gamma * _from_ahead(gain, 1), mask)


def critic_targets(episodes: Episodes) -> Tensor:
    assert episodes.values is not None
    lam = episodes.lam if episodes.critic_lam is None else episodes.critic_lam
    return lambda_returns(episodes.token_rewards, episodes.values, episodes.mask, episodes.gamma, lam)


def gae(episodes: Episodes) -> Tensor:
    assert episodes.values is not None
    returns = lambda_returns(episodes.token_rewards, episodes.values, episodes.mask, episodes.gamma, episodes.lam)
    return episodes.whitened(masked(returns - episodes.values, episodes.mask))


def grpo(episodes: Episodes) -> Tensor:
    centred, size = _centre_in_groups(episodes)
    variance = _group_sum(centred.square(), episodes.group) / (size - 1).clamp(min=1)
    return episodes.spread(centred / (variance.sqrt() + 1e-6))


def dr_grpo(episodes: Episodes) -> Tensor:
    centred, _ = _centre_in_groups(episodes)
    return episodes.spread(centred)


def rloo(episodes: Episodes) -> Tensor:
    centred, size = _centre_in_groups(episodes)
    return episodes.spread(centred * size / (size - 1).clamp(min=1))


def opo(episodes: Episodes) -> Tensor:
    """The baseline of least variance, if the squared norm of a response's gradient grows with its length."""
    centred, _ = _centre_in_groups(episodes)
    lengths = episodes.lengths.to(centred.dtype)
    baseline = _group_sum(lengths * centred, episodes.group) / _group_sum(lengths, episodes.group).clamp(min=1)
    return episodes.spread(centred - baseline)


def gdpo(episodes: Episodes) -> Tensor:
    """GRPO for each reward by itself, so that the one with the widest spread does not drown the others."""
    if episodes.parts is None or episodes.part_weights is None:
        return episodes.whitened(grpo(episodes))
    scored = episodes.mask.any(-1, keepdim=True)
    alone = [grpo(Episodes(part, scored & part.isfinite(), episodes.group)) for part in episodes.parts.split(1, dim=1)]
    return episodes.whitened(episodes.spread(torch.cat(alone, dim=1) @ episodes.part_weights))


def reinforce_pp(episodes: Episodes) -> Tensor:
    return episodes.whitened(_rewards_to_go(episodes, episodes.gamma))


def reinforce_pp_baseline(episodes: Episodes) -> Tensor:
    return episodes.whitened(dr_grpo(episodes))


def remax(episodes: Episodes) -> Tensor:
    assert episodes.greedy_scores is not None
    return _rewards_to_go(episodes, gamma=1.0) - episodes.spread(episodes.greedy_scores)


ADVANTAGES: dict[str, Callable[[Episodes], Tensor]] = {
    estimator.__name__: estimator
    for estimator in (gae, grpo, dr_grpo, rloo, opo, gdpo, reinforce_pp, reinforce_pp_baseline, remax)
}
# What each needs of other responses, so that it can run where the tokens lie.
BY_RESPONSE = (grpo, dr_grpo, rloo, opo, gdpo, reinforce_pp_baseline)  # their scores and lengths
BY_TOKEN = (gae, reinforce_pp, remax)  # nothing
WHITENED = (gae, gdpo, reinforce_pp, reinforce_pp_baseline)  # and, at the end, the mean and variance of the advantages


def _from_ahead(values: Tensor, steps: int) -> Tensor:
    """At t, the value at t + steps, or 0 past the end."""
    return pad(values, (0, steps))[:, steps:]


def _rewards_to_go(episodes: Episodes, gamma: float) -> Tensor:
    rewards = episodes.token_rewards
    return lambda_returns(rewards, torch.zeros_like(rewards), episodes.mask, gamma, lam=1.0)


def _group_sum(values: Tensor, group: Tensor) -> Tensor:
    """For each row, the sum over its group. [B] -> [B]"""
    return values.new_zeros(int(group.max()) + 1).index_add(0, group, values)[group]


def _centre_in_groups(episodes: Episodes) -> tuple[Tensor, Tensor]:
    """Each score less its group's mean, and the group's count of scored responses. Both [B]"""
    group, scored = episodes.group, episodes.mask.any(-1)
    scores = torch.where(scored, episodes.scores, -torch.inf)
    # Measured from the group's best, equal scores give exact zeros, not amplified rounding.
    best = scores.new_full((int(group.max()) + 1,), -torch.inf).scatter_reduce(0, group, scores, "amax")
    shifted = masked(scores - best[group], scored)
    size = _group_sum(scored.to(scores.dtype), group)
    return masked(shifted - _group_sum(shifted, group) / size, scored), size
