"""Finds a misspelt training metric in a callback's conditions, without running an iteration."""

from lightning.pytorch.callbacks import Timer

from lit_rlhf.checks.preflight import stability_callbacks
from lit_rlhf.checks.setup import Data, Module
from lit_rlhf.datamodule import RolloutDataModule
from lit_rlhf.errors import UsageError, suggest
from lit_rlhf.trainer import RLHFTrainer


def check_training_metrics(module: Module, data: Data, trainer: RLHFTrainer) -> None:
    """It says nothing where a callback from elsewhere may log anything."""
    callbacks = getattr(trainer, "callbacks", [])
    if not all(type(each) is Timer or type(each).__module__.startswith("lit_rlhf.") for each in callbacks):
        return
    parts = [f"reward/{reward.name}" for reward in data.mix.rewards] if isinstance(data, RolloutDataModule) else []
    callbacks_own = [name for each in stability_callbacks(trainer) for name in each.logged_metrics()]
    known = [*module.training_metrics, *parts, *callbacks_own]
    # Validation has its own check, and each tool and each reward's outcome has a count.
    open_ended = ("val/", "tools/", *(f"{part}_" for part in parts))
    for callback in stability_callbacks(trainer):
        for name in callback.required_metrics():
            if name not in known and not name.startswith(open_ended):
                raise UsageError(f"{callback.name} watches {name!r}, which is never logged.{suggest(name, known)}")
