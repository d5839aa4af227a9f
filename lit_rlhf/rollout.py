"""What travels from the DataModule to the module. B counts all responses, and N this rank's tokens."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from lit_rlhf.batch import Batch
from lit_rlhf.batch import TokenIds as TokenIds
from lit_rlhf.errors import UsageError
from lit_rlhf.images import ImageFile
from lit_rlhf.parallel import ranks
from lit_rlhf.truncation import TopKTopP

EXAMPLES = 32
Messages = list[dict[str, Any]]
Versions = tuple[tuple[int, int], ...]  # in runs: a count of updates, and how many tokens those weights wrote


@dataclass(frozen=True, slots=True)
class Prompt:
    """One row of a prompt file."""

    content: str | Messages
    ground_truth: Any = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    origin: str = ""  # file and line, for error messages
    ids: TokenIds = ()  # exactly what the engine continues; empty until tokenised
    row_content: str | Messages | None = None  # the file's own, where an environment or an agent has replaced it
    images: tuple[ImageFile, ...] = ()  # one for each <image> in its text

    @classmethod
    def of(cls, record: Sequence[Any]) -> Self:
        """From a `Record`, or a plain tuple of its fields."""
        content, ground_truth, columns, origin, images = record
        return cls(content, ground_truth, columns, origin, images=images)


@dataclass(frozen=True, slots=True)
class Sample:
    """One response to a prompt."""

    prompt: Prompt
    response: str
    response_ids: TokenIds = ()  # with the stop token, if one ended it
    truncated: bool = False
    # Only from an episode in turns: for each token, whether the policy wrote it, and how often it was asked to.
    from_policy: tuple[bool, ...] | None = None
    turns: int = 1
    # Where the template opened the reasoning, or the model marks it otherwise: the response as if it had used these.
    with_think_tags: str | None = None
    transcript: Messages | None = None  # of an episode: each turn's role, text and tokens, and how a tool fared
    messages: Messages | None = None  # the response as chat messages, where its tool calls were parsed
    environment_scores: Mapping[str, float | str | None] | None = None  # from `get_reward`; text says why it failed
    environment: Any = field(default=None, compare=False, repr=False)  # only while the rewards score it

    @property
    def own_tokens(self) -> tuple[bool, ...]:
        """True on each token that the policy wrote, and False on a tool's."""
        return (True,) * len(self.response_ids) if self.from_policy is None else self.from_policy


class ToolUse(NamedTuple):
    name: str  # empty for a call that named none of the tools
    seconds: float
    error: str | None  # malformed, unknown, exception or timeout


class ResponseInfo(NamedTuple):
    """What every rank knows of a response. Its text and its tokens are on one."""

    holder: int
    length: int
    policy_tokens: int  # of those, the ones that no tool added
    truncated: bool
    turns: int | None  # None for a plain response
    versions: Versions = ()
    tool_uses: tuple[ToolUse, ...] | None = None  # None where no calls were parsed

    @classmethod
    def of(cls, sample: Sample, holder: int, versions: Versions = ()) -> Self:
        turns = None if sample.from_policy is None else sample.turns
        uses = tuple(
            ToolUse("" if entry["error"] == "unknown" else entry["name"], entry["seconds"], entry["error"])
            for entry in sample.transcript or ()
            if "seconds" in entry
        )
        sizes = len(sample.response_ids), sample.own_tokens.count(True)
        return cls(holder, *sizes, sample.truncated, turns, versions, None if sample.messages is None else uses)


@dataclass(frozen=True, slots=True)
class Scores:
    """What the rewards gave one sample. NaN is a missing score."""

    total: float
    parts: Mapping[str, float] = field(default_factory=dict)
    counts: Mapping[str, float] = field(default_factory=dict)  # such as gsm8k_unparsed: 1; logged as a batch's sums
    task: float | None = None  # the total without its penalties and bonuses, where it has any
    is_unanswered: bool = False  # whether the graders found no answer in it
    extras: Mapping[str, float] = field(default_factory=dict)  # other numbers that the rewards gave, such as mine_acc

    @property
    def merit(self) -> float:
        """The score without penalties and bonuses."""
        return self.total if self.task is None else self.task


@dataclass(frozen=True)
class Origin:
    """How far the sampler of a rollout may rightly differ from the trainer."""

    engine: str = "The engine"
    dtype: torch.dtype = torch.float32
    is_stale: bool = False  # sampled before the last iteration's updates
    staleness: int = 0  # the most iterations by which a token's weights lag

    @property
    def is_off_policy(self) -> bool:
        return self.is_stale or self.dtype != torch.float32


@dataclass(frozen=True)
class Rollout:
    """One iteration's scored responses. Every rank has the numbers of all, and the text and tokens of some."""

    prompts: tuple[Prompt, ...]  # [B]
    infos: tuple[ResponseInfo, ...]  # [B]
    group: Tensor  # [B] which of the iteration's prompts each answers; a group's rows are adjacent
    own_samples: tuple[Sample, ...]  # this rank's, in the order of `batch.own_rows`
    examples: Mapping[int, Sample]  # a few evenly spaced rows, which every rank has
    batch: Batch
    own_logprobs: Tensor  # [N] in the engine, under the distribution drawn from: tempered, truncated and renormalised
    scores: Tensor  # [B] as the rewards gave them; NaN where missing
    parts: Mapping[str, Tensor] = field(default_factory=dict)  # [B] for each reward, unweighted
    counts: Mapping[str, float] = field(default_factory=dict)  # the sums of its scores' counts
    task_scores: Tensor | None = None  # [B] without penalties and bonuses, where the rewards have any
    unanswered: int = 0  # responses in which the graders found no answer
    greedy_scores: Tensor | None = None  # [B] the score of the same prompt's greedy response
    shaped_scores: Tensor | None = None  # [B] clipped and normalised; NaN where missing or masked
    rounds: tuple["Rollout", ...] = ()  # where flat groups are replaced: all that was sampled to choose these from
    pass_score: float = 1.0  # in validation, the score from which a response passes
    max_new_tokens: int | None = None
    temperature: float = 1.0
    truncation: TopKTopP = field(default_factory=TopKTopP)
    origin: Origin = field(default_factory=Origin)
    version: int = 0  # the updates so far, against which a token's staleness counts
    max_staleness: int | None = None  # None in a run that never samples ahead
    seed: int = 0  # for what else the iteration draws, such as its mini-batches
    seconds: Mapping[str, float] = field(default_factory=dict)  # spent on each phase of making it
    extras: Mapping[str, Tensor] = field(default_factory=dict)  # [B] the rewards' other numbers; NaN where missing
    part_weights: Mapping[str, float] = field(default_factory=dict)  # of the rewards that count in the score
    own_experts: tuple[Tensor | None, ...] = ()  # for each of `own_samples`, its `Completion.experts`

    @classmethod
    def collate(
        cls,
        samples: Sequence[Sample],
        logprobs: Sequence[Sequence[float]],
        scores: Sequence[Scores],
        samples_per_prompt: int,
        infos: Sequence[tuple[Prompt, ResponseInfo]] | None = None,
        kept: Tensor | None = None,
        **fields: Any,
    ) -> Self:
        """Every rank passes all `scores` and `infos`, and its own responses; or, without `infos`, all."""
        if infos is None:
            holders = ranks.join(lambda: [ranks.rank()] * len(ranks.own_share(samples)))
            infos = [
                (each.prompt, ResponseInfo.of(each, holder)) for each, holder in zip(samples, holders, strict=True)
            ]
            samples, logprobs = ranks.own_share(samples), ranks.own_share(logprobs)
        batch = Batch(
            [prompt.ids for prompt, _ in infos],
            [info.length for _, info in infos],
            [info.holder for _, info in infos],
            _end_to_end([sample.response_ids for sample in samples], torch.long),
            _end_to_end([sample.own_tokens for sample in samples], torch.bool),
            kept=kept,
        )
        shown = {at * len(batch) // EXAMPLES for at in range(EXAMPLES)}
        examples = ranks.join(lambda: [pair for pair in zip(batch.own_rows, samples, strict=True) if pair[0] in shown])
        tasks = [score.task for score in scores if score.task is not None]
        extras: dict[str, list[float]] = {}
        for row, score in enumerate(scores):
            for name in (name for name, value in score.extras.items() if math.isfinite(value)):
                if name not in extras:
                    extras[name] = [math.nan] * len(scores)
                extras[name][row] = score.extras[name]
        return cls(
            prompts=tuple(prompt for prompt, _ in infos),
            infos=tuple(info for _, info in infos),
            group=torch.arange(len(batch)) // samples_per_prompt,
            own_samples=tuple(samples),
            examples=dict(sorted(examples)),
            batch=batch,
            own_logprobs=_end_to_end(logprobs, torch.float32),
            scores=torch.tensor([score.total for score in scores], dtype=torch.float64),
            parts={
                name: torch.tensor([score.parts[name] for score in scores], dtype=torch.float64)
                for name in scores[0].parts
            },
            counts={name: sum(score.counts[name] for score in scores) for name in scores[0].counts},
            task_scores=torch.tensor(tasks, dtype=torch.float64) if tasks else None,
            unanswered=sum(score.is_unanswered for score in scores),
            extras={name: torch.tensor(column, dtype=torch.float64) for name, column in extras.items()},
            **fields,
        )

    @property
    def samples(self) -> tuple[Sample, ...]:
        """All of them, which only a lone process has. [B]"""
        self._require_whole("samples", "own_samples")
        return self.own_samples

    @property
    def loss_mask(self) -> Tensor:
        """Likewise, and padded. [B, T]"""
        self._require_whole("loss_mask", "batch.loss_mask")
        return self.batch.whole(self.batch.loss_mask)

    @property
    def engine_logprobs(self) -> Tensor:
        """Likewise. [B, T]"""
        self._require_whole("engine_logprobs", "own_logprobs")
        return self.batch.whole(self.own_logprobs)

    @property
    def own_versions(self) -> Tensor:
        """For each token, the updates that the weights which wrote it had had; -1 for a tool's. [N]"""
        runs = [run for row in self.batch.own_rows for run in self.infos[row].versions]
        versions, counts = torch.tensor(runs, dtype=torch.long).view(-1, 2).T
        written = self.batch.loss_mask
        return torch.full(written.shape, -1).masked_scatter(written, versions.repeat_interleave(counts))

    @staticmethod
    def _require_whole(name: str, own: str) -> None:
        if ranks.world_size() > 1:
            raise UsageError(
                f"No rank holds all of rollout.{name}. rollout.{own} is this rank's part, of the rows in "
                "rollout.batch.own_rows, and rollout.examples has a few responses from all ranks."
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

    @property
    def learning_tokens(self) -> Tensor:
        """How many tokens of each response are learnt from: none, if it is masked or has no score. [B]"""
        scored = self.training_scores.isfinite()
        if self.greedy_scores is not None:
            scored &= self.greedy_scores.isfinite()
        return self.policy_tokens * scored

    @property
    def sampled_tokens(self) -> int:
        """On all ranks and in all rounds."""
        return sum(int(sampled.policy_tokens.sum()) for sampled in self.rounds or [self])

    @cached_property
    def policy_tokens(self) -> Tensor:
        return torch.tensor([info.policy_tokens for info in self.infos])

    def __len__(self) -> int:
        return len(self.infos)

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        """Lightning calls this. Tokens go to the device later, a micro-batch at a time."""
        return self


def response_rows(rollout: Rollout, samples: Mapping[int, Sample], step: int) -> list[dict[str, Any]]:
    columns = {name: values.tolist() for name, values in {"score": rollout.scores, **rollout.parts}.items()}
    return [
        {
            "step": step,
            "prompt": sample.prompt.content,
            "response": sample.response,
            "truncated": sample.truncated,
        }
        | {name: values[row] if math.isfinite(values[row]) else None for name, values in columns.items()}
        | ({"images": [image.path for image in sample.prompt.images]} if sample.prompt.images else {})
        | ({"transcript": sample.transcript} if sample.transcript else {})
        for row, sample in samples.items()
    ]


def _end_to_end(rows: Sequence[Sequence[float]], dtype: torch.dtype) -> Tensor:
    return torch.tensor(list(chain.from_iterable(rows)), dtype=dtype)
