"""How several rewards become one score."""

import math
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import lit_rlhf.rewards.ensemble  # noqa: F401  (a config's short name resolves only once its class is imported)
from lit_rlhf.errors import UsageError, first_line
from lit_rlhf.parallel import ranks
from lit_rlhf.rewards.base import Progress, Reward, Verdict
from lit_rlhf.rewards.by_source import BySourceReward
from lit_rlhf.rewards.missing import MissingScores
from lit_rlhf.rollout import Prompt, Sample, Scores

SMALL_SCORE = 0.5  # a grader that pays less for its best response may itself be the bonus


class Unscored(Reward):
    """Holds the place of scores that the module fills in."""

    def __call__(self, samples: Sequence[Sample]) -> list[float]:
        return [0.0] * len(samples)


@dataclass
class _Part:
    """A reward, under the name and with the weight that it has in this run."""

    name: str
    reward: Reward
    weight: float
    missing: MissingScores

    @classmethod
    def of(cls, reward: Reward, prefix: str = "") -> "_Part":
        return cls(prefix + reward.name, reward, reward.weight, MissingScores(reward))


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
        self._is_aside = False
        self.reset()

    def reset(self) -> None:
        """Undo what callbacks did to it in an earlier run."""
        self._parts = list(map(_Part.of, self.rewards))
        self._task: list[str] = []  # the parts that say how well the task was done; the first batch settles them
        self.tolerates_missing = False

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
        return self.score_shares(ranks.own_share(samples), [sample.prompt for sample in samples])

    def score_shares(self, share: Sequence[Sample], prompts: Sequence[Prompt]) -> list[Scores]:
        """Every rank passes its own share of the samples, and the prompts of all, and gets all scores."""
        columns = {part.name: ranks.join(partial(self._verdicts, part.reward, share)) for part in self._parts}
        self._task = self._task or self._find_task(columns)
        deciding = {part.name for part in self._deciding}
        scores = [self._combine(row, deciding) for row in zip(*columns.values(), strict=True)]
        unscored = [math.isnan(score.total) for score in scores]
        # Every rank sees the same verdicts, so all end the run together.
        for part in () if self._is_aside or self.tolerates_missing else self._parts:
            part.missing.review(prompts, columns[part.name], unscored)
        return scores

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For an experiment, whose failures count towards no reward's patience and end no run."""
        self._is_aside = True
        try:
            yield
        finally:
            self._is_aside = False

    @property
    def configured(self) -> list[tuple[str, float]]:
        return [(reward.name, reward.weight) for reward in self.rewards]

    @property
    def is_costly(self) -> bool:
        return any(reward.is_model for reward in self.rewards)

    @property
    def weights(self) -> dict[str, float]:
        """Of the rewards that count in the score, as callbacks have left them."""
        return {part.name: part.weight for part in self._parts if part.weight}

    @property
    def penalty_weights(self) -> dict[str, float]:
        return {name: weight for name, weight in self.weights.items() if name not in self._task}

    @property
    def adopted(self) -> bool:
        return len(self._parts) > len(self.rewards)

    @property
    def remedies(self) -> list[str]:
        """What callbacks have done to it."""
        if self.adopted:
            return ["validation's reward in place of its own"]
        changed = [part for part in self._parts if part.weight != part.reward.weight]
        return [f"the reward {part.name!r} at a weight of {part.weight:.2g}" for part in changed]

    def turn_down(self, name: str, factor: float) -> None:
        next(part for part in self._parts if part.name == name).weight *= factor

    def adopt(self, other: "RewardMix") -> None:
        """Learn from the other's rewards in place of this one's task, which is then only logged."""
        for name in self._task:
            self.turn_down(name, 0.0)
        adopted = [_Part.of(reward, "validation_") for reward in other.rewards if not reward.is_shaping]
        self._parts, self._task = self._parts + adopted, []

    def state_dict(self) -> dict[str, Any]:
        weights = {part.name: part.weight for part in self._parts}
        return {"weights": weights, "task": list(self._task), "adopted": self.adopted}

    def load_state_dict(self, state: dict[str, Any], validation: "RewardMix | None") -> None:
        if validation is not None:
            self.adopt(validation)
        if state["weights"].keys() != {part.name for part in self._parts}:  # what it had adopted is gone
            self.reset()
            return
        self._task = state["task"]
        for part in self._parts:
            part.weight = state["weights"][part.name]

    @property
    def _deciding(self) -> list[_Part]:
        weighted = [part for part in self._parts if part.weight] or self._parts
        return [part for part in weighted if not part.reward.is_shaping] or weighted

    def _verdicts(self, reward: Reward, samples: Sequence[Sample]) -> list[Verdict]:
        try:
            return reward.verdicts(samples)
        except Exception as error:
            if self._is_aside:  # it may need whole groups, or a column that these prompts lack
                return [Verdict(None, "crashed", first_line(error))] * len(samples)
            if ranks.world_size() == 1 or reward.is_sharded or isinstance(error, UsageError):
                raise
            traceback.print_exc()  # only this kind of error reaches the other ranks, which must help to save the run
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise UsageError(f"On rank {ranks.rank()}, the reward {reward.name!r} raised {cause}.") from error

    def _find_task(self, columns: dict[str, list[Verdict]]) -> list[str]:
        """All that do more than take away, but for the bonuses beside a grader. In doubt, a reward is the task's."""
        scores = {name: [verdict.score or 0.0 for verdict in column] or [0.0] for name, column in columns.items()}

        def only_takes(part: _Part) -> bool:
            paid = [part.weight * score for score in scores[part.name]]
            return max(paid) <= 0 > min(paid)

        parts = [part for part in self._deciding if not only_takes(part)] or self._deciding
        graders = [part for part in parts if part.reward.is_grader and not 0 < max(scores[part.name]) < SMALL_SCORE]
        lead = max((part.weight for part in graders), default=-math.inf)
        return [p.name for p in parts if p.reward.is_grader is not False or p.reward.is_model or p.weight > lead]

    def _combine(self, verdicts: Sequence[Verdict], deciding: set[str]) -> Scores:
        pairs = list(zip(self._parts, verdicts, strict=True))
        paid = {part.name: part.weight * verdict.score for part, verdict in pairs if verdict.score is not None}
        is_missing = any(verdict.failed and part.weight for part, verdict in pairs) or deciding.isdisjoint(paid)
        task = math.nan if is_missing else math.fsum(paid.get(name, 0.0) for name in self._task)
        return Scores(
            math.nan if is_missing else math.fsum(paid.values()),
            {part.name: math.nan if verdict.score is None else verdict.score for part, verdict in pairs},
            {
                f"{part.name}_{outcome}": float(verdict.outcome == outcome)
                for part, verdict in pairs
                for outcome in part.reward.outcomes
            },
            task if self.penalty_weights else None,
            _is_unanswered([verdict for part, verdict in pairs if part.reward.is_grader]),
            {f"{part.name}_{key}": value for part, verdict in pairs for key, value in verdict.extras.items()},
        )


def _is_unanswered(verdicts: Sequence[Verdict]) -> bool:
    return bool(verdicts) and all(verdict.outcome == "unparsed" for verdict in verdicts)
