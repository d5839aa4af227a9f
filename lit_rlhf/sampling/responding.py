"""Samples and scores the responses to one batch of prompts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from lit_rlhf.engines import Completion, Request, Sampling
from lit_rlhf.engines.sampler import Sampler
from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.stopwatch import Stopwatch
from lit_rlhf.prompts.batches import PromptBatch, derive_seed
from lit_rlhf.prompts.encoding import PromptEncoder, decode_response
from lit_rlhf.rewards.mix import RewardMix
from lit_rlhf.rollout import Origin, Outline, Prompt, Rollout, Sample, Scores
from lit_rlhf.sampling.settings import without_stop_token
from lit_rlhf.sampling.turns import Response, Turns


@dataclass(frozen=True)
class Recipe:
    """How training, or validation, gets its responses and scores."""

    sampling: Sampling
    samples_per_prompt: int
    mix: RewardMix
    greedy_baseline: bool = False


@dataclass(frozen=True)
class Group:
    """One prompt's scored responses."""

    outlines: Sequence[tuple[Prompt, Outline]]
    responses: Sequence[Response]  # those of them that this rank holds
    scores: Sequence[Scores]
    greedy_score: float | None
    origin: Origin


class Responder:
    def __init__(
        self, sampler: Sampler, encoder: PromptEncoder, function: Callable[..., Any] | None, longest: int
    ) -> None:
        self.sampler, self.encoder = sampler, encoder
        self._turns = None if function is None else Turns(function, encoder, sampler.generate, longest)

    def __call__(
        self, batch: PromptBatch, recipe: Recipe, watch: Stopwatch, following: PromptBatch | None = None
    ) -> list[Group]:
        """A group for each prompt. An engine that overlaps starts on `following` while these are scored."""
        size, starts = recipe.samples_per_prompt, _starts(batch, recipe.samples_per_prompt)
        with watch("sampling"):
            early = self.sampler.take_ahead(_requests(starts))
        with self.sampler.ready(watch, new_weights=batch.follows_update):
            responses = self._respond(starts, recipe.sampling, early)
            greedy_starts = _starts(batch, 1) if recipe.greedy_baseline else []
            greedy = self._respond(greedy_starts, replace(recipe.sampling, temperature=0.0)) if greedy_starts else []
        if following is not None:
            self.begin(following, recipe)

        with watch("scoring"):
            outlines = _outlines(starts, responses)
            scores = recipe.mix.score_shares([sample for sample, _ in responses], [prompt for prompt, _ in starts])
            baseline = recipe.mix.score_shares([sample for sample, _ in greedy], batch.prompts) if greedy_starts else []
        origin = replace(self.sampler.origin, is_stale=early is not None)
        held = dict(zip(ranks.own_share(range(len(starts))), responses, strict=True))
        return [
            Group(
                outlines[at : at + size],
                [held[row] for row in range(at, at + size) if row in held],
                scores[at : at + size],
                baseline[group].total if baseline else None,
                origin,
            )
            for group, at in enumerate(range(0, len(starts), size))
        ]

    @property
    def overlaps(self) -> bool:
        """A rollout function's turns need collectives, which no thread may make beside the trainer's."""
        return self.sampler.engine.overlap and self._turns is None

    def begin(self, batch: PromptBatch, recipe: Recipe) -> None:
        self.sampler.begin(_requests(_starts(batch, recipe.samples_per_prompt)), recipe.sampling)

    def close(self) -> None:
        self.sampler.close()
        if self._turns is not None:
            self._turns.close()

    def _respond(
        self, starts: Sequence[tuple[Prompt, int]], sampling: Sampling, early: list[Completion] | None = None
    ) -> list[Response]:
        """Those of this rank's share."""
        if self._turns is not None:
            return self._turns(starts, sampling)
        completions = self.sampler.generate(_requests(starts), sampling) if early is None else early
        responses: list[Response] = []
        for (prompt, _), done in zip(ranks.own_share(starts), completions, strict=True):
            said = without_stop_token(done.ids, sampling)
            text = decode_response(self.encoder.tokenizer, prompt, said)
            tagged = self.encoder.reasoning(prompt, said, text)
            sample = Sample(prompt, text, done.ids, done.finish_reason == "length", with_think_tags=tagged)
            responses.append((sample, done.logprobs))
        return responses


def collate(groups: Sequence[Group], recipe: Recipe, **extras: Any) -> Rollout:
    size, sampling = recipe.samples_per_prompt, recipe.sampling
    responses = [response for group in groups for response in group.responses]
    greedy = [group.greedy_score for group in groups for _ in range(size)]
    return Rollout.collate(
        [sample for sample, _ in responses],
        [logprobs for _, logprobs in responses],
        [score for group in groups for score in group.scores],
        size,
        [outline for group in groups for outline in group.outlines],
        greedy_scores=torch.tensor(greedy, dtype=torch.float64) if recipe.greedy_baseline else None,
        part_weights=recipe.mix.weights,
        max_new_tokens=sampling.max_new_tokens,
        temperature=sampling.temperature or 1.0,
        truncation=sampling.truncation,
        origin=max((group.origin for group in groups), key=lambda origin: origin.is_stale),
        **extras,
    )


def _outlines(starts: Sequence[tuple[Prompt, int]], share: Sequence[Response]) -> list[tuple[Prompt, Outline]]:
    """Of all ranks' responses. A prompt travels only where an episode has changed it."""
    own = [
        (None if sample.prompt is prompt else sample.prompt, Outline.of(sample, ranks.rank()))
        for (prompt, _), (sample, _) in zip(ranks.own_share(starts), share, strict=True)
    ]
    pairs = zip(starts, ranks.join(own.copy), strict=True)
    return [(changed or prompt, outline) for (prompt, _), (changed, outline) in pairs]


def _starts(batch: PromptBatch, samples_per_prompt: int) -> list[tuple[Prompt, int]]:
    """Each response's prompt and seed."""
    prompts = [prompt for prompt in batch.prompts for _ in range(samples_per_prompt)]
    return [(prompt, derive_seed(batch.seed, row)) for row, prompt in enumerate(prompts)]


def _requests(starts: Sequence[tuple[Prompt, int]]) -> list[Request]:
    return [Request(prompt.ids, seed) for prompt, seed in starts]
