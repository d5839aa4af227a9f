"""The rewards of a run: the user's, and those that its algorithm and its environments bring."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from lit_rlhf.rewards import FunctionReward, OverlongPenalty, Reward
from lit_rlhf.rewards.mix import RewardMix

Rewards = Sequence[Reward | Callable[..., Any]]
OVERLONG_WEIGHT = 0.5  # DAPO's is 1, beside a grader that runs from −1 to 1


class Scoring:
    def __init__(self, training: Rewards, validation: Rewards) -> None:
        self.training, self.validation = (list(map(_as_reward, given)) for given in (training, validation))

    def __bool__(self) -> bool:
        """Whether the user gave any reward for training."""
        return bool(self.training)

    def offer_environments(self) -> bool:
        """Whether any reward takes them."""
        for reward in self.training + self.validation:
            if isinstance(reward, FunctionReward):
                reward.offer_environments()
        return any(reward.reads_environments for reward in self.training + self.validation)

    def mixes(
        self, added: Sequence[Reward] = (), overlong_buffer: float = 0.0, limit: int = 0
    ) -> tuple[RewardMix, RewardMix]:
        """For training and for validation. Over that last share of `limit` tokens, a penalty sets in."""
        rewards = RewardMix([*self.training, *added]).rewards
        if overlong_buffer and not any(isinstance(reward, OverlongPenalty) for reward in rewards):
            rewards.append(OverlongPenalty(limit, math.ceil(overlong_buffer * limit), weight=OVERLONG_WEIGHT))
        training = RewardMix(rewards)
        return training, RewardMix(self.validation) if self.validation else training


def _as_reward(given: Reward | Callable[..., Any]) -> Reward:
    return given if isinstance(given, Reward) else FunctionReward(given)
