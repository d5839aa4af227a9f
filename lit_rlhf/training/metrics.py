"""What an iteration logs. docs/reference/metrics.md defines each name. Every rank must call each function."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import torch
from torch import Tensor
from torchmetrics import MeanMetric

from lit_rlhf.algorithms.kl import KLPenalty, k1, k3
from lit_rlhf.batch import Batch
from lit_rlhf.parallel import ranks
from lit_rlhf.rollout import Rollout
from lit_rlhf.training.episodes import EPISODE_METRICS, staleness_metrics, tool_metrics
from lit_rlhf.training.experience import Experience
from lit_rlhf.training.moments import Moments, count_distinct
from lit_rlhf.training.standard_error import identity, standard_error

_SCORE = ("score", "score_stderr", "levels")
ROLLOUT_METRICS = (  # beside the rewards' own
    *(f"reward/{name}" for name in (*_SCORE, "std", "flat_groups", "unscored", "ground_truths")),
    *(f"task/{name}" for name in _SCORE),
    *(f"response/{name}" for name in ("count", "length", "truncated", "unanswered", "distinct_2")),
    *("response/turns", "response/tool_tokens", "sampling/rounds", "sampling/flat_groups_left"),
    *EPISODE_METRICS,
)
POLICY_METRICS = ("actor/entropy", "kl/engine", "kl/ref", "kl/anchor", "critic/explained_variance")
PENALTY_METRICS = ("kl/coef", "kl/weight", "kl/share", "actor/advantage_std")
_PRIME_ABOVE_IDS = 2**31 - 1


class Means:
    """Running means by name, of values that are already the same on every rank."""

    def __init__(self) -> None:
        self._means: dict[str, MeanMetric] = {}

    def add(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            if name not in self._means:
                # A NaN must show in the mean: callbacks look for it.
                self._means[name] = MeanMetric(nan_strategy="disable", sync_on_compute=False)
            self._means[name].update(value)

    def __contains__(self, name: str) -> bool:
        return name in self._means

    def compute(self) -> dict[str, float]:
        return {name: float(mean.compute()) for name, mean in self._means.items()}


def rollout_metrics(rollout: Rollout) -> dict[str, float]:
    if not rollout.rounds:
        of_episodes = tool_metrics(rollout) | staleness_metrics(rollout)
        return _score_metrics(rollout) | _task_metrics(rollout) | _response_metrics(rollout) | of_episodes
    # The groups that were chosen are no fair sample of the policy. The first round is, and its size never changes.
    return rollout_metrics(rollout.rounds[0]) | {
        **staleness_metrics(rollout),
        "sampling/rounds": float(len(rollout.rounds)),
        "sampling/flat_groups_left": fmean(rollout.flat_groups(rollout.training_scores)),
    }


def policy_metrics(experience: Experience, written: Tensor) -> dict[str, float]:
    """Of the policy that sampled, before any update. `written` marks its tokens, scored or not."""
    old, entropy, sampler = experience.old_logprobs, experience.old_entropy, experience.sampler_logprobs
    assert old is not None and entropy is not None and sampler is not None
    metrics = {
        "actor/entropy": Moments.over_ranks(entropy[written]).mean,
        "kl/engine": mean_kl(experience.engine_logprobs, sampler, written),
    }
    for name, other in (("kl/ref", experience.ref_logprobs), ("kl/anchor", experience.anchor_logprobs)):
        if other is not None:
            metrics[name] = Moments.over_ranks(k1(old, other)[written]).mean
    if experience.values is not None and experience.returns is not None:
        values, returns = experience.values[experience.mask], experience.returns[experience.mask]
        metrics["critic/explained_variance"] = _explained_variance(values, returns)
    return metrics


def penalty_metrics(
    experience: Experience, scores: Tensor, updates: Mapping[str, float], penalty: KLPenalty, coef: float
) -> dict[str, float]:
    """`scores` are those that were learnt from. [B]"""
    spread = Moments.over_ranks(experience.advantages[experience.mask]).deviation
    opposed = _reward_deviation(experience, scores) if penalty.in_reward else spread
    return {
        "kl/coef": coef,
        "kl/weight": coef / opposed if opposed and penalty.anchor == "reference" else 0.0,
        "kl/share": penalty_share(experience, scores, updates),
        "actor/advantage_std": spread,
    }


def penalty_share(experience: Experience, scores: Tensor, metrics: Mapping[str, float]) -> float:
    """The KL penalty's size against the score's if it is in the reward, else against the policy loss's."""
    if experience.reward_kl_penalty is not None:
        penalty = Moments.over_ranks(experience.reward_kl_penalty[experience.mask])
        return abs(penalty.count * penalty.mean) / max(float(scores.abs().nansum()), 1e-8)
    # The mean policy loss is near 0 by design, so take the size of its terms.
    size = Moments.over_ranks(experience.advantages[experience.mask].abs()).mean
    return abs(metrics.get("actor/kl_loss", 0.0)) / size if size else 0.0


def _reward_deviation(experience: Experience, scores: Tensor) -> float:
    """That of the advantages in units of reward, before any rescaling."""
    if experience.values is not None and experience.returns is not None:
        return Moments.over_ranks((experience.returns - experience.values)[experience.mask]).deviation
    return _deviation(scores[scores.isfinite()])


def _deviation(values: Tensor) -> float:
    return float(values.std()) if len(values) > 1 else 0.0


def mean_kl(sampler_logprobs: Tensor, other_logprobs: Tensor, mask: Tensor) -> float:
    """The KL from the policy that drew the tokens to another, by k3, in nats for each token."""
    return Moments.over_ranks(k3(sampler_logprobs[mask], other_logprobs[mask])).mean


def step_kl(experience: Experience, logprobs: Tensor, batch: Batch, rows: Sequence[int]) -> float:
    """How far the policy has moved in this iteration, on the tokens of `rows`."""
    assert experience.old_logprobs is not None
    chosen = torch.isin(torch.arange(len(batch)), torch.tensor(rows))
    return mean_kl(experience.old_logprobs, logprobs, batch.loss_mask & batch.spread(chosen))


def distinct_pairs(batch: Batch) -> float:
    """The share that is distinct, of the pairs of neighbouring tokens that the policy wrote."""
    rows = batch.spread(torch.arange(len(batch)))
    is_pair = (rows[1:] == rows[:-1]) & batch.loss_mask[1:] & batch.loss_mask[:-1]
    pairs = (batch.ids[:-1] * _PRIME_ABOVE_IDS + batch.ids[1:])[is_pair]
    return count_distinct(pairs) / max(int(ranks.sum_over_ranks(is_pair.sum())), 1)


def _score_metrics(rollout: Rollout) -> dict[str, float]:
    scores, flat = rollout.scores[rollout.scores.isfinite()], rollout.flat_groups(rollout.scores)
    return {
        "reward/score": float(scores.mean()),
        "reward/std": _deviation(scores),
        "reward/score_stderr": _standard_error(rollout, rollout.scores),
        "reward/flat_groups": fmean(flat) if len(flat) < len(rollout) else 0.0,  # a lone response is no group
        "reward/levels": float(len(scores.unique())),
        "reward/ground_truths": fmean(prompt.ground_truth is not None for prompt in rollout.prompts),
        "reward/unscored": float(len(rollout) - len(scores)),
        "response/unanswered": rollout.unanswered / len(rollout),
        **{f"reward/{name}": float(part.nanmean()) for name, part in {**rollout.extras, **rollout.parts}.items()},
        **{f"reward/{name}": count for name, count in rollout.counts.items()},
    }


def _task_metrics(rollout: Rollout) -> dict[str, float]:
    if rollout.task_scores is None:
        return {}
    scores = rollout.task_scores[rollout.task_scores.isfinite()]
    return {
        "task/score": float(scores.mean()),
        "task/score_stderr": _standard_error(rollout, rollout.task_scores),
        "task/levels": float(len(scores.unique())),
    }


def _standard_error(rollout: Rollout, scores: Tensor) -> float:
    prompts = rollout.prompts[:: len(rollout) // rollout.group_count]
    means = scores.view(rollout.group_count, -1).nanmean(-1).tolist()
    return standard_error(zip(map(identity, prompts), means, strict=True))


def _response_metrics(rollout: Rollout) -> dict[str, float]:
    infos = rollout.infos
    metrics = {
        "response/count": float(len(infos)),
        "response/length": fmean(info.policy_tokens for info in infos),
        "response/truncated": fmean(info.truncated for info in infos),
        "response/distinct_2": distinct_pairs(rollout.batch),
    }
    if turns := [info.turns for info in infos if info.turns is not None]:
        metrics["response/turns"] = fmean(turns)
        metrics["response/tool_tokens"] = fmean(info.length - info.policy_tokens for info in infos)
    return metrics


def _explained_variance(values: Tensor, returns: Tensor) -> float:
    unexplained, total = (Moments.over_ranks(part).variance for part in (returns - values, returns))
    return 0.0 if total < 1e-12 else 1 - unexplained / total
