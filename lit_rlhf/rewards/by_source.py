"""Lets each prompt's `data_source` pick its reward, as in verl."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from lit_rlhf.errors import UsageError, suggest
from lit_rlhf.rewards.base import Reward, Verdict
from lit_rlhf.rewards.code.reward import CodeReward
from lit_rlhf.rewards.graders.gsm8k import GSM8KReward
from lit_rlhf.rewards.graders.math import MathReward
from lit_rlhf.rewards.graders.text import ExactMatchReward

if TYPE_CHECKING:
    import torch

    from lit_rlhf.rollout import Prompt, Sample

_KNOWN_SOURCES: dict[type[Reward], tuple[str, ...]] = {
    GSM8KReward: ("openai/gsm8k", "gsm8k"),
    MathReward: (
        "DigitalLearningGmbH/MATH-lighteval",
        "lighteval/MATH",
        "HuggingFaceH4/MATH-500",
        "math",
        "math_dapo*",
        "aime*",
        "*/aime*",
        "numina_*",
    ),
    CodeReward: ("apps", "codecontests", "codeforces", "taco"),
    ExactMatchReward: ("searchR1_*",),
}


class _Selection(Sequence["Prompt"]):
    """Some of the prompts, without a copy: a million may be unpacked only as they are read."""

    def __init__(self, prompts: Sequence[Prompt], rows: list[int]) -> None:
        self.prompts, self.rows = prompts, rows

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Prompt]:
        """In one pass, as a prompt that is looked up alone has all its neighbours unpacked too."""
        wanted = set(self.rows)
        return (prompt for row, prompt in enumerate(self.prompts) if row in wanted)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self.prompts[row] for row in self.rows[index]]
        return self.prompts[self.rows[index]]


class BySourceReward(Reward):
    """Scores each response with the reward of its prompt's `data_source`. verl's usual sources are known.

    - `GSM8KReward` grades `openai/gsm8k` and `gsm8k`.
    - `MathReward` grades `DigitalLearningGmbH/MATH-lighteval`, `lighteval/MATH`, `HuggingFaceH4/MATH-500`, `math`,
      `math_dapo*`, `aime*`, `*/aime*` and `numina_*`.
    - `CodeReward` grades `apps`, `codecontests`, `codeforces` and `taco`.
    - `ExactMatchReward` grades `searchR1_*`.

    Each gives 1 or 0. verl differs in three ways: its GSM8K grader is the strict one, it gives -1 for a wrong answer to
    `math`, `math_dapo` and `aime*`, and it gives partial credit for code.

    Args:
        sources: The reward for each source, tried before the known ones, as in `{"mine/*": {class_path: MathReward}}`.
            A source may hold `*`, and the first match wins.
        default: The reward for any other source. Without it, such a source is refused.
        name: Its part is logged as reward/NAME.
        weight: Its factor in the total score.
    """

    def __init__(
        self,
        sources: dict[str, Reward] | None = None,
        default: Reward | None = None,
        *,
        name: str = "by_source",
        weight: float = 1.0,
    ) -> None:
        super().__init__(name, weight)
        self.sources, self.default = dict(sources or {}), default
        for kind, patterns in _KNOWN_SOURCES.items():
            reward = kind()  # type: ignore[call-arg]
            self.sources |= {pattern: reward for pattern in patterns if pattern not in self.sources}
        self._chosen: dict[str, Reward] = {}
        self._used: list[Reward] = []

    def check(self, prompts: Sequence[Prompt]) -> None:
        rows = self._rows(prompts)
        for reward, own in rows.items():
            reward.check(_Selection(prompts, own))
        self._used = list(dict.fromkeys([*self._used, *rows]))
        self.outcomes = tuple(dict.fromkeys(outcome for reward in self._used for outcome in reward.outcomes))
        self.is_grader = any(reward.is_grader for reward in self._used) or None
        self.is_model = any(reward.is_model for reward in self._used)
        self.max_missing = max((reward.max_missing for reward in self._used), default=self.max_missing)
        self.patience = max((reward.patience for reward in self._used), default=self.patience)

    def reference(self, prompt: Prompt) -> str | None:
        (reward,) = self._rows([prompt])
        return reward.reference(prompt)

    def start(self, device: torch.device) -> None:
        for reward in self._used:
            reward.start(device)
        self.is_sharded = any(reward.is_sharded for reward in self._used)  # a model finds that out as it starts

    def close(self) -> None:
        for reward in self._used:
            reward.close()

    def __call__(self, samples: Sequence[Sample]) -> list[Verdict]:
        rows = self._rows(sample.prompt for sample in samples)
        verdicts = {}
        # In the same order on every rank, whatever its share holds, since a sharded reward is a collective.
        for reward in dict.fromkeys([*self._used, *rows]):
            own, reward.progress = rows.get(reward, []), self.progress
            for row, verdict in zip(own, reward.verdicts([samples[row] for row in own]), strict=True):
                score = None if verdict.score is None else reward.weight * verdict.score
                verdicts[row] = replace(verdict, score=score)
        return [verdicts[row] for row in range(len(samples))]

    def _rows(self, prompts: Iterable[Prompt]) -> dict[Reward, list[int]]:
        rows: dict[Reward, list[int]] = {}
        for row, prompt in enumerate(prompts):
            source = str(prompt.columns.get("data_source") or "")
            if source not in self._chosen:
                self._chosen[source] = self._choose(source, prompt.origin)
            rows.setdefault(self._chosen[source], []).append(row)
        return rows

    def _choose(self, source: str, origin: str) -> Reward:
        matches = (r for pattern, r in self.sources.items() if fnmatchcase(source.lower(), pattern.lower()))
        if reward := next(matches, self.default):
            return reward
        if not source:
            raise UsageError(f"{origin} has no data_source to pick a reward by. Give a reward in data.rewards.")
        raise UsageError(
            f"{origin}: no reward is known for the data_source {source!r:.80}.{suggest(source, self.sources)} "
            "In data.rewards, give one reward for all, or a BySourceReward with this among its sources."
        )
