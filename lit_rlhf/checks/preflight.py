"""The checks that `fit` runs first. They refuse only what is sure to fail."""

from contextlib import suppress

from lit_rlhf.callbacks.base import CoefficientCallback, StabilityCallback
from lit_rlhf.callbacks.hooks.coefficient import require_one_controller
from lit_rlhf.checks.capacity import is_far_too_large, remedy, shortage
from lit_rlhf.checks.setup import Data, Module, Setup
from lit_rlhf.datamodule import RolloutDataModule
from lit_rlhf.errors import UsageError, suggest, warn
from lit_rlhf.modules.supervised import SupervisedModule
from lit_rlhf.parallel.launch import check_launch
from lit_rlhf.parallel.strategies import dims_of
from lit_rlhf.trainer import RLHFTrainer
from lit_rlhf.training.validation import validation_metric_names


def preflight_check(module: Module, data: Data, trainer: RLHFTrainer) -> None:
    check_launch(trainer)
    check_callbacks(module, trainer)
    check_layout(module, data, trainer)
    data.prepare(module)
    check_validation_metrics(module, data, trainer)
    setup = None
    with suppress(Exception):  # a model that cannot be built without weights may still train
        setup = Setup.of(module, data, trainer)
    if setup and (problem := shortage(setup)):
        if is_far_too_large(setup):
            raise UsageError(f"{problem}. {remedy(setup)}")
        warn(f"{problem}. {remedy(setup)}")


def check_callbacks(module: Module, trainer: RLHFTrainer) -> None:
    require_one_controller(stability_callbacks(trainer))
    for callback in stability_callbacks(trainer):
        if isinstance(callback, CoefficientCallback):
            callback.on_fit_start(trainer, module)  # finds its coefficient, or says why not


def check_layout(module: Module, data: Data, trainer: RLHFTrainer) -> None:
    module.check_networks(dims_of(trainer), world_size=trainer.num_devices * trainer.num_nodes)
    ranks = trainer.num_devices * trainer.num_nodes
    size = data.engine.ranks_per_replica if isinstance(data, RolloutDataModule) else 1
    if ranks % size:
        raise UsageError(f"The engine's tensor_parallel_size, {size}, does not divide the {ranks} ranks. Lower it.")


def check_validation_metrics(module: Module, data: Data, trainer: RLHFTrainer) -> None:
    """After `data.prepare`. The first iteration shows whether the other metrics exist."""
    watched = [(each.name, name) for each in stability_callbacks(trainer) for name in each.required_metrics()]
    watched = [(owner, name) for owner, name in watched if name.startswith("val/")]
    logged: list[str] = []
    if watched and data.val_batches:
        logged = module.validation_metrics if isinstance(module, SupervisedModule) else validation_metric_names(data)
    for owner, name in watched:
        if name not in logged:
            hint = suggest(name, logged) if logged else " Set data.val_files."
            raise UsageError(f"{owner} watches {name!r}, which is never logged.{hint}")


def stability_callbacks(trainer: RLHFTrainer) -> list[StabilityCallback]:
    return [each for each in getattr(trainer, "callbacks", []) if isinstance(each, StabilityCallback)]
