"""What travels from the DataModule to the module. B counts responses; T is the longest one's length."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from lit_rlhf.truncation import Truncation

TokenIds = tuple[int, ...]
Messages = list[dict[str, Any]]


@dataclass(frozen=True, slots=True)
class Prompt:
    """One row of a prompt file."""

    content: str | Messages
    ground_truth: Any = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    origin: str = ""  # file and line, for error messages
    ids: TokenIds = ()  # exactly what the engine continues; empty until tokenised


@dataclass(frozen=True, slots=True)
class Sample:
    """One response to a prompt."""

    prompt: Prompt
    response: str
    response_ids: TokenIds = ()  # with the stop token, if one ended it
    truncated: bool = False
    # Only from a rollout function: for each token, whether the policy wrote it, and how often it was asked to.
    from_policy: tuple[bool, ...] | None = None
    turns: int = 1

    @property
    def own_tokens(self) -> tuple[bool, ...]:
        """True on each token that the policy wrote, and False on a tool's."""
        return (True,) * len(self.response_ids) if self.from_policy is None else self.from_policy


@dataclass(frozen=True, slots=True)
class Scores:
    """What the rewards gave one sample. NaN is a missing score."""

    total: float
    parts: Mapping[str, float] = field(default_factory=dict)
    counts: Mapping[str, float] = field(default_factory=dict)  # such as gsm8k_unparsed: 1; logged as a batch's sums


@dataclass(frozen=True)
class Origin:
    """How far the sampler of a rollout may rightly differ from the trainer."""

    engine: str = "The engine"
    dtype: torch.dtype = torch.float32
    is_stale: bool = False  # sampled before the last iteration's updates

    @property
    def is_off_policy(self) -> bool:
        return self.is_stale or self.dtype != torch.float32


@dataclass(frozen=True)
class Rollout:
    """One iteration's scored responses. Every rank holds all of them, in the same order."""

    samples: tuple[Sample, ...]  # [B]
    group: Tensor  # [B] which of the iteration's prompts each answers; a group's rows are adjacent
    loss_mask: Tensor  # [B, T] True on the tokens that the policy wrote, and not on a tool's or on padding
    engine_logprobs: Tensor  # [B, T] under the distribution drawn from: tempered, truncated and renormalised
    scores: Tensor  # [B] as the rewards gave them; NaN where missing
    parts: Mapping[str, Tensor] = field(default_factory=dict)  # [B] for each reward, unweighted
    counts: Mapping[str, float] = field(default_factory=dict)  # the sums of its scores' counts
    greedy_scores: Tensor | None = None  # [B] the score of the same prompt's greedy response
    shaped_scores: Tensor | None = None  # [B] clipped and normalised; NaN where missing or masked
    rounds: tuple["Rollout", ...] = ()  # where flat groups are replaced: all that was sampled to choose these from
    pass_score: float = 1.0  # in validation, the score from which a response passes
    max_new_tokens: int | None = None
    temperature: float = 1.0
    truncation: Truncation = field(default_factory=Truncation)
    origin: Origin = field(default_factory=Origin)
    seed: int = 0  # for what else the iteration draws, such as its mini-batches
    seconds: Mapping[str, float] = field(default_factory=dict)  # spent on each phase of making it

    @classmethod
    def collate(
        cls,
        samples: Sequence[Sample],
        logprobs: Sequence[Sequence[float]],
        scores: Sequence[Scores],
        samples_per_prompt: int,
        **extras: Any,
    ) -> Self:
        """Pad lists with one entry for each response into a batch."""
        # From lengths, never from the pad id, which is often the stop token's too.
        lengths = torch.tensor([len(sample.response_ids) for sample in samples])
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        flat_logprobs = torch.tensor([logprob for response in logprobs for logprob in response])
        return cls(
            samples=tuple(samples),
            group=torch.arange(len(samples)) // samples_per_prompt,
            loss_mask=mask.masked_scatter(mask, torch.tensor([own for sample in samples for own in sample.own_tokens])),
            engine_logprobs=torch.zeros(mask.shape).masked_scatter(mask, flat_logprobs),
            scores=torch.tensor([score.total for score in scores], dtype=torch.float64),
            parts={
                name: torch.tensor([score.parts[name] for score in scores], dtype=torch.float64)
                for name in scores[0].parts
            },
            counts={name: sum(score.counts[name] for score in scores) for name in scores[0].counts},
            **extras,
        )

    @property
    def group_count(self) -> int:
        return int(self.group[-1]) + 1

    @property
    def training_scores(self) -> Tensor:
        """What the policy learns from. [B]"""
        return self.scores if self.shaped_scores is None else self.shaped_scores

    def flat_groups(self, scores: Tensor) -> list[bool]:
        """For each group, whether its `scores`, less the missing ones, are all equal."""
        levels: list[set[float]] = [set() for _ in range(self.group_count)]
        for group, score in zip(self.group.tolist(), scores.tolist(), strict=True):
            if math.isfinite(score):
                levels[group].add(score)
        return [len(found) <= 1 for found in levels]

    def __len__(self) -> int:
        return len(self.samples)

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        """Lightning calls this to move a batch."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        moved: dict[str, Any] = {name: tensor.to(device, non_blocking=non_blocking) for name, tensor in tensors.items()}
        return replace(self, **moved)
