"""The names that an RL iteration logs, so that a misspelt one can be refused before it runs."""

from collections.abc import Iterable

from lit_rlhf.training.expert_load import EXPERT_METRICS
from lit_rlhf.training.metrics import PENALTY_METRICS, POLICY_METRICS, ROLLOUT_METRICS
from lit_rlhf.training.speed import SPEED_METRICS


def of_updates(has_critic: bool, terms: Iterable[str] = ()) -> list[str]:
    """`terms` are those that callbacks have added to the objective."""
    shared = ("clip_fraction", "grad_norm", "lr")
    actor = [
        f"actor/{name}" for name in (*shared, "dropped_fraction", *(f"{term}_loss" for term in ("pg", "kl", *terms)))
    ]
    return actor + [f"critic/{name}" for name in (*shared, "loss") if has_critic]


def of_iteration(has_critic: bool, has_reference: bool, has_teacher: bool) -> list[str]:
    names = ["step", "kl/step", "kl/noise", "kl/engine_limit", "kl/teacher", "actor/held", *of_updates(has_critic)]
    names += [*ROLLOUT_METRICS, *POLICY_METRICS, *PENALTY_METRICS, *EXPERT_METRICS, *SPEED_METRICS]
    lacking = {"critic/explained_variance": not has_critic, "kl/ref": not has_reference, "kl/teacher": not has_teacher}
    return [name for name in names if not lacking.get(name)]
