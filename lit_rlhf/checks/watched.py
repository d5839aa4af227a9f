"""Finds a misspelt training metric in a callback's conditions, without running an iteration."""

from lightning.pytorch.callbacks import Timer

from lit_rlhf.checks.quick import stability_callbacks
from lit_rlhf.datamodule import RolloutDataModule
from lit_rlhf.errors import UsageError, suggest
from lit_rlhf.module import RLHFModule
from lit_rlhf.trainer import RLHFTrainer
from lit_rlhf.training.metrics import UPDATE_METRICS

# All that some run logs, beside its updates' and its rewards' own. A test holds them against docs/metrics.md.
_SECTIONS = {
    "kl": "ref step engine coef share weight",
    "reward": "score std score_stderr flat_groups levels unscored ground_truths",
    "response": "count length truncated distinct_2 turns tool_tokens",
    "sampling": "rounds flat_groups_left",
    "actor": "entropy advantage_std",
    "critic": "explained_variance",
    "time": "weight_sync sampling scoring evaluating updating iteration tokens_per_second peak_memory_gib mfu",
}


def training_metric_names(has_critic: bool) -> list[str]:
    names = ["step"]
    for section, own in _SECTIONS.items():
        if has_critic or section != "critic":
            names += [f"{section}/{name}" for name in (*own.split(), *UPDATE_METRICS.get(section, ()))]
    return names


def check_training_metrics(module: RLHFModule, data: RolloutDataModule, trainer: RLHFTrainer) -> None:
    """It says nothing where a callback from elsewhere may log anything."""
    callbacks = getattr(trainer, "callbacks", [])
    if not all(type(each) is Timer or type(each).__module__.startswith("lit_rlhf.") for each in callbacks):
        return
    parts = [f"reward/{reward.name}" for reward in data.mix.rewards]
    terms = [f"actor/{each.name}_loss" for each in stability_callbacks(trainer)]  # a named bonus or leash logs one
    known = [*training_metric_names(module.critic_source is not None), *parts, *terms]
    if not module.use_reference:
        known.remove("kl/ref")
    open_ended = ("val/", *(f"{part}_" for part in parts))  # validation has its own check; a reward counts outcomes
    for callback in stability_callbacks(trainer):
        for name in callback.required_metrics():
            if name not in known and not name.startswith(open_ended):
                raise UsageError(f"{callback.name} watches {name!r}, which is never logged.{suggest(name, known)}")
