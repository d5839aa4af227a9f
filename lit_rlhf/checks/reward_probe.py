"""Tries each reward on made-up responses to the run's own prompts."""

from collections.abc import Sequence
from contextlib import closing
from statistics import fmean

import torch

from lit_rlhf.checks.overview import spread_over
from lit_rlhf.checks.setup import classifiers_in
from lit_rlhf.datamodule import RolloutDataModule
from lit_rlhf.errors import UsageError, first_line, warn
from lit_rlhf.models.sizes import ModelSize
from lit_rlhf.rewards import Reward, Verdict
from lit_rlhf.rollout import Prompt, Sample
from lit_rlhf.tools.environments import EnvironmentReward

TRIED_PROMPTS = 4  # and one more of each data source
LARGEST_MODEL = 1e9  # parameters
_SEARCHED_PROMPTS = 2000
_EMPTY, _UNRELATED, _REFERENCE = "an empty response", "an unrelated sentence", "the reference solution"


def try_reward(reward: Reward, data: RolloutDataModule) -> str:
    """What it gave, in a line. Raises `UsageError` if it raised or gave no score."""
    if any(ModelSize.of(scorer.source).parameters > LARGEST_MODEL for scorer in classifiers_in(reward)):
        return f"{reward.name}: not tried, as its model is large. `check --run` tries it."
    if reward.reads_environments or isinstance(reward, EnvironmentReward):
        return f"{reward.name}: not tried, as it needs an episode. `check --run` tries it."
    uses = ((data.mix, data.train_batches), (data.val_mix, data.val_batches))
    prompts = [prompt for mix, batches in uses if reward in mix.rewards for prompt in _varied(batches.prompts)]
    cases = [(kind, prompt, text) for prompt in prompts for kind, text in _responses(reward, prompt).items()]
    if not cases:
        return f"{reward.name}: not tried, as there are no validation prompts."
    samples = [Sample(p, text, tuple(data.tokenizer.encode(text, add_special_tokens=False))) for _, p, text in cases]
    verdicts = list(zip(cases, _score(reward, samples), strict=True))

    failures = [(kind, prompt, verdict) for (kind, prompt, _), verdict in verdicts if verdict.failed]
    crashes = [failure for failure in failures if failure[0] != _EMPTY and failure[2].outcome == "crashed"]
    if failures:
        kind, prompt, verdict = (crashes or failures)[0]
        problem = f"The reward {reward.name!r} failed on {kind} to {prompt.origin}: {verdict.detail.rstrip('.')}."
        if crashes or len(failures) == len(verdicts):
            raise UsageError(f"{problem} Mend it, so that any text gets a number, or None for no score.")
        warn(f"{problem} Such a response will get no score.")

    _review_references(reward, [(prompt, verdict) for (kind, prompt, _), verdict in verdicts if kind == _REFERENCE])
    scores: dict[str, list[float]] = {}
    for (kind, _, _), verdict in verdicts:
        scores.setdefault(kind, []).extend([] if verdict.score is None else [verdict.score])
    means = {kind: f"{fmean(given):.3g}" if given else "no score" for kind, given in scores.items()}
    return f"{reward.name}: " + ", ".join(f"{mean} for {kind}" for kind, mean in means.items()) + "."


def _review_references(reward: Reward, tried: Sequence[tuple[Prompt, Verdict]]) -> None:
    if failed := [pair for pair in tried if pair[1].outcome in ("wrong", "unparsed", "timeout", "crashed")]:
        prompt, verdict = failed[0]
        warn(
            f"{len(failed)} of {len(tried)} reference solutions fail under the reward {reward.name!r}, so right "
            f"responses may fail too. For {prompt.origin}: {verdict.detail.rstrip('.') or verdict.outcome}."
        )


def _score(reward: Reward, samples: Sequence[Sample]) -> list[Verdict]:
    try:
        with closing(reward):
            reward.start(torch.device("cpu"))
            return reward.verdicts(samples)
    except UsageError:
        raise
    except Exception as error:  # a user's own class
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise UsageError(
            f"The reward {reward.name!r} raised {cause}. Mend it, so that any text gets a score."
        ) from error


def _varied(prompts: Sequence[Prompt]) -> list[Prompt]:
    by_source = {str(prompt.columns.get("data_source")): prompt for prompt in spread_over(prompts, _SEARCHED_PROMPTS)}
    chosen = [*spread_over(prompts, TRIED_PROMPTS), *by_source.values()]
    return list({prompt.origin: prompt for prompt in chosen}.values())


def _responses(reward: Reward, prompt: Prompt) -> dict[str, str]:
    responses = {_UNRELATED: "The weather was mild, and the train left on time.", _EMPTY: ""}
    if reference := reward.reference(prompt):
        return {_REFERENCE: reference} | responses
    if not isinstance(prompt.ground_truth, str | int | float):
        return responses
    truth = str(prompt.ground_truth)
    marked = truth if "####" in truth else f"The answer is \\boxed{{{truth}}}.\n#### {truth}"
    return {"the ground truth": truth, "the ground truth marked as an answer": marked} | responses
