"""What every task's module shares: the runner, the optimizers, and the count of iterations."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch.optim import Optimizer

from lit_rlhf.errors import UsageError, require_positive, warn
from lit_rlhf.host import PolicyArgument
from lit_rlhf.lightning_internals import count_iteration
from lit_rlhf.models.sizing import size_passes
from lit_rlhf.modules.networks import NetworkOptions, Networks
from lit_rlhf.modules.options import plain_options
from lit_rlhf.parallel.checkpoints import read_trainer_state
from lit_rlhf.parallel.fsdp import changing_state
from lit_rlhf.parallel.gradients import clip_gradients, gradient_norm
from lit_rlhf.parallel.stopwatch import Stopwatch
from lit_rlhf.parallel.storage import load_tensors
from lit_rlhf.parallel.untrusted import TensorReader
from lit_rlhf.training.expert_load import expert_metrics
from lit_rlhf.training.lineage import Lineage
from lit_rlhf.training.metrics import Means
from lit_rlhf.training.optimizers import Optimization, Schedule, adamw, scheduled_rate
from lit_rlhf.training.runner import Runner
from lit_rlhf.training.speed import speed_metrics
from lit_rlhf.training.user_optimizers import has_scheduler, optimizers_of, step_schedulers

_OF_LOADING = ("map_location", "strict", "weights_only")


class Iteration(NamedTuple):
    watch: Stopwatch
    updates: Means  # of what each update logged


class BaseModule(Networks):
    """A task's `training_step` runs inside `one_iteration`, gets a gradient from `runner`, and applies it."""

    def __init__(
        self,
        policy: PolicyArgument,
        tokenizer: Any,
        networks: NetworkOptions,
        optimization: Optimization,
        micro_batch_tokens: int | None,
        logit_chunk_tokens: int | None,
    ) -> None:
        require_positive(micro_batch_tokens=micro_batch_tokens, logit_chunk_tokens=logit_chunk_tokens)
        super().__init__(policy, tokenizer, networks)
        self.automatic_optimization = False
        self.peak_lrs, self.schedule = optimization.lrs, optimization.schedule
        self.adam_betas, self.weight_decay = optimization.betas, optimization.weight_decay
        self.max_grad_norm = optimization.max_norm
        self.micro_batch_tokens, self.logit_chunk_tokens = micro_batch_tokens, logit_chunk_tokens
        self.is_mid_update = False  # while it is set, the weights are of no whole iteration
        self._runner: Runner | None = None
        self._stepping: list[Optimizer] = []

    def keep_options(self, given: Mapping[str, Any]) -> None:
        """As `hparams`, for `load_from_checkpoint`."""
        self.save_hyperparameters({"policy": self.policy_source.lasting_name} | plain_options(given))

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **options: Any) -> Self:  # type: ignore[override]
        """As Lightning's. It also takes a checkpoint in a run folder of `RLHFTrainer`, which it loads on the CPU."""
        if not (isinstance(checkpoint_path, str | PathLike) and Path(checkpoint_path).is_dir()):
            return super().load_from_checkpoint(checkpoint_path, *args, **options)
        state = read_trainer_state(folder := Path(checkpoint_path))
        TensorReader(folder).verify()
        given = {name: value for name, value in options.items() if name not in _OF_LOADING}
        saved, taken = state.get("hyper_parameters") or Lineage.of(state).options(), inspect.signature(cls).parameters
        takes_all = any(each.kind == each.VAR_KEYWORD for each in taken.values())
        module = cls(**{name: value for name, value in saved.items() if takes_all or name in taken} | given)
        module._build_as_saved(Lineage.of(state))
        module.on_load_checkpoint(state)
        load_tensors(changing_state(module), folder)
        return module

    def setup(self, stage: str) -> None:
        if getattr(self.trainer, "overfit_batches", 0):
            raise UsageError("overfit_batches does not apply, as the data moves on by itself. Give it fewer rows.")
        super().setup(stage)
        self._runner = None

    @property
    def runner(self) -> Runner:
        """Made at the first step of a `fit`, when the engine and the optimizers have taken their memory."""
        if self._runner is None:
            given = (self.gradient_checkpointing, self.micro_batch_tokens, self.logit_chunk_tokens)
            sizes = size_passes(list(self._trained.values()), *given)
            self._runner = Runner(self._networks, self.dims, sizes, self.manual_backward)
        return self._runner

    @contextmanager
    def one_iteration(self, seconds_before: Mapping[str, float], tokens: int) -> Iterator[Iteration]:
        """One `global_step`, however many updates it has. The arguments are what making its batch took and gave."""
        iteration = Iteration(Stopwatch(self.device), Means())
        # The networks choose their own precision. Lightning's autocast would reach the losses and backward passes too.
        with torch.autocast(self.dims.device.type, enabled=False):
            yield iteration
        flops = sum(network.take_flops() for network in self._networks)
        speed = speed_metrics(seconds_before, iteration.watch.seconds, tokens, flops, self.dims)
        load = expert_metrics(self.trained_network)
        self.log_dict(iteration.updates.compute() | load | speed | {"step": self.global_step + 1.0})
        count_iteration(self.trainer)
        step_schedulers(self.trainer)
        self.is_mid_update = False

    def apply_gradient(self, network: str, losses: Mapping[str, float], section: str = "") -> dict[str, float]:
        """Step the optimizers of the network in that attribute. Returns the metrics, under `section` or its name."""
        self._stepping = optimizers = optimizers_of(self.get_submodule(network), network, self.trainer)
        for optimizer in optimizers:
            self._follow_schedule(optimizer, network)
        measured = {**losses, "grad_norm": float(gradient_norm(*optimizers))}
        metrics = {f"{section or network}/{name}": value for name, value in measured.items()}
        self.log_dict(metrics)

        def note_rate() -> None:  # inside the step, where a callback's cut shows
            metrics.setdefault(f"{section or network}/lr", max(float(group["lr"]) for group in optimizer.param_groups))

        self.is_mid_update = True
        for optimizer in optimizers:
            # Through the strategy, the callbacks' hooks run but Lightning does not count a step.
            self.trainer.strategy.optimizer_step(optimizer, note_rate)
        self.zero_grad()
        self._stepping = []
        return metrics

    def _follow_schedule(self, optimizer: Optimizer, network: str) -> None:
        """A subclass's own optimizers and schedulers keep their rates."""
        if (rate := scheduled_rate(optimizer)) and not has_scheduler(optimizer, self.trainer):
            factor = self.schedule.factor(self.global_step, self.trainer.estimated_stepping_batches)
            rate.set(optimizer, self.peak_lrs[network] * factor)
        elif self.schedule != Schedule():
            warn("lr_schedule and lr_warmup_iterations have no effect beside your own optimizer or scheduler.")

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Lightning calls this after the callbacks' hooks, so they see the gradient unclipped."""
        if self.max_grad_norm is not None:
            norm = gradient_norm(*(optimizers := self._stepping or [optimizer]))
            for each in optimizers:
                clip_gradients(each, self.max_grad_norm, norm)

    def log_held_out(self, metrics: Mapping[str, float]) -> None:
        """At the end of a validation, or of a test, under whose name they then go."""
        if self.trainer.testing:
            self.log_dict({name.replace("val/", "test/", 1): value for name, value in metrics.items()}, sync_dist=True)
        else:
            self.log_dict({**metrics, "step": float(self.global_step)}, sync_dist=True)

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def on_test_epoch_start(self) -> None:
        self.on_validation_epoch_start()

    def on_test_epoch_end(self) -> None:
        self.on_validation_epoch_end()

    def configure_optimizers(self) -> list[Optimizer]:
        return [
            adamw(self.get_submodule(network), lr, self.adam_betas, self.weight_decay)
            for network, lr in self.peak_lrs.items()
        ]
