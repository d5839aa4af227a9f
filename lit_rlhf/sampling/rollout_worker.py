"""Samples and scores the responses to one batch of prompts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lit_rlhf.engines import Sampling
from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.stopwatch import Stopwatch
from lit_rlhf.prompts.batches import PromptBatch, derive_seed
from lit_rlhf.rewards.mix import RewardMix
from lit_rlhf.rollout import Origin, Prompt, ResponseInfo, Rollout, Sample, Scores
from lit_rlhf.sampling.agent_loop import EpisodeStart, Response
from lit_rlhf.sampling.collector import Collector, Lookahead, RankBatch
from lit_rlhf.truncation import NO_TOKEN, unlisted


@dataclass(frozen=True)
class RolloutConfig:
    """How training, or validation, gets its responses and scores."""

    sampling: Sampling
    samples_per_prompt: int
    mix: RewardMix
    greedy_baseline: bool = False


@dataclass(frozen=True)
class Group:
    """One prompt's scored responses."""

    infos: Sequence[tuple[Prompt, ResponseInfo]]
    responses: Sequence[Response]  # those of them that this rank holds
    scores: Sequence[Scores]
    greedy_score: float | None
    origin: Origin


class RolloutWorker:
    def __init__(self, collector: Collector, encode_images: Callable[[Sequence[Prompt]], list[Prompt]] = list) -> None:
        self.collector, self.encode_images = collector, encode_images
        self.step = 0  # the updates so far
        self.max_staleness = 0

    def generate(
        self, batch: PromptBatch, config: RolloutConfig, watch: Stopwatch, following: Sequence[PromptBatch] = ()
    ) -> list[Group]:
        """A group for each prompt. The engine goes on with `following` while these are scored and learnt from."""
        batch, *following = map(self._with_images, (batch, *following))
        size, collector = config.samples_per_prompt, self.collector
        prompts = [prompt for prompt in batch.prompts for _ in range(size)]
        ahead = (
            Lookahead([_rank_batch(each, config) for each in following], self.max_staleness)
            if batch.for_training
            else None
        )
        version_to_sync = self.step if batch.follows_update else None
        collected = collector.collect(_rank_batch(batch, config), watch, version_to_sync, ahead)
        rows = ranks.own_share(range(len(prompts)))
        responses, greedy = collected[: len(rows)], collected[len(rows) :]
        with watch("scoring"):
            infos = _response_infos(prompts, responses)
            scores = config.mix.score_shares(_to_score(responses), prompts)
            baseline = config.mix.score_shares(_to_score(greedy), batch.prompts) if config.greedy_baseline else []
        collector.release()

        held = {row: response._replace(environment=None) for row, response in zip(rows, responses, strict=True)}
        return [
            Group(
                infos[at : at + size],
                [held[row] for row in range(at, at + size) if row in held],
                scores[at : at + size],
                baseline[group].total if baseline else None,
                self._origin(infos[at : at + size]),
            )
            for group, at in enumerate(range(0, len(prompts), size))
        ]

    def collate(self, groups: Sequence[Group], config: RolloutConfig, **extras: Any) -> Rollout:
        bound = self.max_staleness if self.collector.sampler.engine.runs_ahead else None
        return collate(groups, config, version=self.collector.version, max_staleness=bound, **extras)

    def _with_images(self, batch: PromptBatch) -> PromptBatch:
        """Each rank processes the images of its share, and all get the ids."""
        if all(prompt.ids for prompt in batch.prompts):
            return batch
        return replace(batch, prompts=ranks.join(lambda: self.encode_images(ranks.own_share(batch.prompts))))

    def _origin(self, infos: Sequence[tuple[Prompt, ResponseInfo]]) -> Origin:
        lag = self.collector.version - min(version for _, info in infos for version, _ in info.versions)
        return replace(self.collector.sampler.origin, is_stale=lag > 0, staleness=lag)


def collate(groups: Sequence[Group], config: RolloutConfig, **extras: Any) -> Rollout:
    size, sampling = config.samples_per_prompt, config.sampling
    responses = [response for group in groups for response in group.responses]
    greedy = [group.greedy_score for group in groups for _ in range(size)]
    return Rollout.collate(
        [response.sample for response in responses],
        [response.logprobs for response in responses],
        [score for group in groups for score in group.scores],
        size,
        [info for group in groups for info in group.infos],
        kept=_kept(responses, sampling.list_width) if sampling.list_width else None,
        own_experts=tuple(response.experts for response in responses),
        greedy_scores=torch.tensor(greedy, dtype=torch.float64) if config.greedy_baseline else None,
        part_weights=config.mix.weights,
        max_new_tokens=sampling.max_new_tokens,
        temperature=sampling.temperature or 1.0,
        truncation=sampling.truncation,
        origin=max((group.origin for group in groups), key=lambda origin: origin.staleness),
        **extras,
    )


def _kept(responses: Sequence[Response], width: int) -> Tensor:
    """[N, width]"""
    lengths = [len(response.logprobs) for response in responses]
    column = unlisted(sum(lengths), width)
    for response, rows in zip(responses, column.split(lengths), strict=True):
        ids, is_drawn = torch.tensor(response.sample.response_ids), torch.tensor(response.sample.own_tokens)
        rows[:, 0] = ids.masked_fill(is_drawn, NO_TOKEN)  # a tool's token is a set of one, which costs no ranking
        for start, kept in response.kept:
            if kept is not None:
                rows[start : start + len(kept)] = kept
    return column


def _to_score(responses: Sequence[Response]) -> list[Sample]:
    return [
        each.sample if each.environment is None else replace(each.sample, environment=each.environment)
        for each in responses
    ]


def _response_infos(prompts: Sequence[Prompt], share: Sequence[Response]) -> list[tuple[Prompt, ResponseInfo]]:
    """Of all ranks' responses. A prompt travels only where an episode may have changed it."""
    changed_prompts = [None if response.sample.from_policy is None else response.sample.prompt for response in share]
    infos = [ResponseInfo.of(response.sample, ranks.rank(), response.versions) for response in share]
    own = list(zip(changed_prompts, infos, strict=True))
    pairs = zip(prompts, ranks.join(own.copy), strict=True)
    return [(changed or prompt, info) for prompt, (changed, info) in pairs]


def _own_starts(batch: PromptBatch, size: int, sampling: Sampling) -> list[EpisodeStart]:
    rows = ranks.own_share(range(len(batch.prompts) * size))
    return [
        EpisodeStart(batch.prompts[row // size], derive_seed(batch.seed, row), sampling, row // size) for row in rows
    ]


def _rank_batch(batch: PromptBatch, config: RolloutConfig) -> RankBatch:
    """This rank's responses, and then its greedy ones."""
    greedy = _own_starts(batch, 1, replace(config.sampling, temperature=0.0)) if config.greedy_baseline else []
    return RankBatch(batch.seed, _own_starts(batch, config.samples_per_prompt, config.sampling) + greedy)
