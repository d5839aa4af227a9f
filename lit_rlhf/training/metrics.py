"""What an iteration logs. docs/metrics.md defines each name."""

from collections.abc import Mapping, Sequence
from itertools import compress, pairwise
from statistics import fmean

from torch import Tensor
from torchmetrics import MeanMetric

from lit_rlhf.algorithms.kl import KLPenalty, k1, k3
from lit_rlhf.algorithms.masked import masked, masked_mean
from lit_rlhf.rollout import Rollout, Sample
from lit_rlhf.training.experience import Experience

UPDATE_METRICS = {
    "actor": ("pg_loss", "kl_loss", "entropy_loss", "leash_loss", "clip_fraction", "grad_norm", "lr"),
    "critic": ("loss", "clip_fraction", "grad_norm", "lr"),
}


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
        return _score_metrics(rollout) | _response_metrics(rollout.samples)
    # The groups that were chosen are no fair sample of the policy. The first round is, and its size never changes.
    return rollout_metrics(rollout.rounds[0]) | {
        "sampling/rounds": float(len(rollout.rounds)),
        "sampling/flat_groups_left": fmean(rollout.flat_groups(rollout.training_scores)),
    }


def policy_metrics(experience: Experience) -> dict[str, float]:
    """Of the policy that sampled, before any update."""
    old, mask = experience.old, experience.rollout.loss_mask
    assert old is not None
    metrics = {
        "actor/entropy": float(masked_mean(old.entropy, mask)),
        "kl/engine": mean_kl(experience.rollout.engine_logprobs, old.sampler_logprobs, mask),
    }
    if experience.ref_logprobs is not None:
        metrics["kl/ref"] = float(masked_mean(k1(old.logprobs, experience.ref_logprobs), mask))
    if experience.values is not None and experience.returns is not None:
        values, returns = experience.values[experience.mask], experience.returns[experience.mask]
        metrics["critic/explained_variance"] = _explained_variance(values, returns)
    return metrics


def penalty_metrics(
    experience: Experience, updates: Mapping[str, float], penalty: KLPenalty, coef: float
) -> dict[str, float]:
    spread = _deviation(experience.advantages[experience.mask])
    opposed = _reward_deviation(experience) if penalty.in_reward else spread
    return {
        "kl/coef": coef,
        "kl/weight": coef / opposed if opposed and penalty.anchor == "reference" else 0.0,
        "kl/share": penalty_share(experience, updates),
        "actor/advantage_std": spread,
    }


def penalty_share(experience: Experience, metrics: Mapping[str, float]) -> float:
    """The KL penalty's size against the score's if it is in the reward, else against the policy loss's."""
    if experience.kl_charge is not None:
        penalty = masked(experience.kl_charge, experience.mask).sum().abs()
        return float(penalty / experience.rollout.training_scores.abs().nansum().clamp(min=1e-8))
    # The mean policy loss is near 0 by design, so take the size of its terms.
    size = float(masked_mean(experience.advantages.abs(), experience.mask))
    return abs(metrics.get("actor/kl_loss", 0.0)) / size if size else 0.0


def _reward_deviation(experience: Experience) -> float:
    """That of the advantages in units of reward, before any rescaling."""
    if experience.values is not None and experience.returns is not None:
        return _deviation((experience.returns - experience.values)[experience.mask])
    scores = experience.rollout.training_scores
    return _deviation(scores[scores.isfinite()])


def _deviation(values: Tensor) -> float:
    return float(values.std()) if len(values) > 1 else 0.0


def mean_kl(sampler_logprobs: Tensor, other_logprobs: Tensor, mask: Tensor) -> float:
    """The KL from the policy that drew the tokens to another, by k3, in nats for each token."""
    return float(masked_mean(k3(sampler_logprobs, other_logprobs), mask))


def distinct_pairs(samples: Sequence[Sample]) -> float:
    pairs = [
        pair
        for sample in samples
        for pair in compress(pairwise(sample.response_ids), map(all, pairwise(sample.own_tokens)))
    ]
    return len(set(pairs)) / max(len(pairs), 1)


def _score_metrics(rollout: Rollout) -> dict[str, float]:
    scores, flat = rollout.scores[rollout.scores.isfinite()], rollout.flat_groups(rollout.scores)
    return {
        "reward/score": float(scores.mean()),
        "reward/std": _deviation(scores),
        "reward/score_stderr": _standard_error(rollout),
        "reward/flat_groups": fmean(flat) if len(flat) < len(rollout) else 0.0,  # a lone response is no group
        "reward/levels": float(len(scores.unique())),
        "reward/ground_truths": fmean(sample.prompt.ground_truth is not None for sample in rollout.samples),
        "reward/unscored": float(len(rollout) - len(scores)),
        **{f"reward/{name}": float(part.nanmean()) for name, part in rollout.parts.items()},
        **{f"reward/{name}": count for name, count in rollout.counts.items()},
    }


def _standard_error(rollout: Rollout) -> float:
    """Of the mean score. Responses to one prompt are alike, so a prompt gives one value."""
    means = rollout.scores.view(rollout.group_count, -1).nanmean(-1)
    means = means[means.isfinite()]
    return _deviation(means) / max(len(means), 1) ** 0.5


def _response_metrics(samples: Sequence[Sample]) -> dict[str, float]:
    metrics = {
        "response/count": float(len(samples)),
        "response/length": fmean(sum(sample.own_tokens) for sample in samples),
        "response/truncated": fmean(sample.truncated for sample in samples),
        "response/distinct_2": distinct_pairs(samples),
    }
    if samples[0].from_policy is not None:
        metrics["response/turns"] = fmean(sample.turns for sample in samples)
        metrics["response/tool_tokens"] = fmean(sample.own_tokens.count(False) for sample in samples)
    return metrics


def _explained_variance(values: Tensor, returns: Tensor) -> float:
    if len(returns) < 2 or returns.var() < 1e-12:
        return 0.0
    return float(1 - (returns - values).var() / returns.var())
