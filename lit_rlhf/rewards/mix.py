"""How several rewards become one score."""

import math
from collections.abc import Sequence

import torch

import lit_rlhf.rewards.classifier  # noqa: F401  (a config's short name resolves only once its class is imported)
from lit_rlhf.errors import UsageError
from lit_rlhf.parallel import ranks
from lit_rlhf.rewards.base import Progress, Reward, Verdict
from lit_rlhf.rewards.by_source import BySourceReward
from lit_rlhf.rewards.missing import MissingScores
from lit_rlhf.rollout import Prompt, Sample, Scores


class RewardMix:
    """The weighted sum of several rewards. With none, each prompt's `data_source` picks its grader.

    A response has no score if a reward failed on it, or if all but the shaping ones abstained.
    A reward of weight 0 is only logged.
    """

    def __init__(self, rewards: Sequence[Reward]) -> None:
        self.rewards = list(rewards) or [BySourceReward()]
        names = [reward.name for reward in self.rewards]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise UsageError(f"Two rewards are named {min(repeated)!r}. Give each a name of its own.")
        weighted = [reward for reward in self.rewards if reward.weight] or self.rewards
        deciding = [reward for reward in weighted if not reward.is_shaping] or weighted
        self._deciding = {reward.name for reward in deciding}
        self._missing = [MissingScores(reward) for reward in self.rewards]

    def check(self, prompts: Sequence[Prompt]) -> None:
        for reward in self.rewards:
            reward.check(prompts)

    def start(self, device: torch.device) -> None:
        for reward in self.rewards:
            reward.start(device)

    def close(self) -> None:
        for reward in self.rewards:
            reward.close()

    def set_progress(self, step: int, max_steps: int, epoch: float) -> None:
        for reward in self.rewards:
            reward.progress = Progress(step, max_steps, epoch)

    def __call__(self, samples: Sequence[Sample]) -> list[Scores]:
        """Every rank passes all samples, scores its share of them, and gets all scores."""
        columns = [ranks.share_out(samples, reward.verdicts) for reward in self.rewards]
        scores = [self._combine(row) for row in zip(*columns, strict=True)]
        unscored = [math.isnan(score.total) for score in scores]
        # Every rank sees the same verdicts, so all end the run together.
        for missing, verdicts in zip(self._missing, columns, strict=True):
            missing.review(samples, verdicts, unscored)
        return scores

    def _combine(self, verdicts: Sequence[Verdict]) -> Scores:
        pairs = list(zip(self.rewards, verdicts, strict=True))
        given = {reward.name: verdict.score for reward, verdict in pairs if verdict.score is not None}
        is_spoilt = any(verdict.failed and reward.weight for reward, verdict in pairs)
        total = math.fsum(reward.weight * given.get(reward.name, 0) for reward in self.rewards)
        return Scores(
            math.nan if is_spoilt or self._deciding.isdisjoint(given) else total,
            {reward.name: given.get(reward.name, math.nan) for reward in self.rewards},
            {
                f"{reward.name}_{outcome}": float(verdict.outcome == outcome)
                for reward, verdict in pairs
                for outcome in reward.outcomes
            },
        )
