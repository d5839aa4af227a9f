"""`check --run`: an iteration and a save, then a resume, another iteration and a rollback.

Responses run to the limit, from the longest prompts. All is written to a folder of its own, which is then removed.
"""

import logging
import shutil
import sys
import uuid
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import torch
from lightning.pytorch import Callback

from lit_rlhf.callbacks import Rollback, StabilityCallback
from lit_rlhf.callbacks.base import for_task
from lit_rlhf.checks.capacity import gib
from lit_rlhf.checks.dry_run_monitor import ITERATION, DryRunMonitor
from lit_rlhf.checks.overview import measured_prompts
from lit_rlhf.checks.rows import measured_rows
from lit_rlhf.checks.setup import Data, Module
from lit_rlhf.datamodule import RolloutDataModule
from lit_rlhf.errors import UsageError, first_line
from lit_rlhf.modules.rl import RLHFModule
from lit_rlhf.parallel import ranks
from lit_rlhf.sampling.shaping import Shaping
from lit_rlhf.tasks import task_of
from lit_rlhf.trainer import RLHFTrainer

log = logging.getLogger("lit_rlhf")

_OWN_ROLLBACK = "DryRun"
_TRAINER_OPTIONS = {
    "logger": False,
    "profiler": None,
    "enable_progress_bar": False,
    "enable_checkpointing": True,
    "max_epochs": -1,
    "max_time": None,
    "min_steps": None,
    "min_epochs": None,
    "num_sanity_val_steps": 0,
    "limit_val_batches": 1,
}
# A new module, the config's new callbacks, and what makes a trainer with other options.
Build = Callable[[], tuple[Module, list[Callback], Callable[..., RLHFTrainer]]]


class DryRun:
    """Every rank runs it, as Lightning's launcher starts the same command for each."""

    def __init__(self, build: Build, data: Data, run_folder: Path) -> None:
        self.build, self.data, self.monitor = build, data, DryRunMonitor()
        # Beside the run folder, where the real checkpoints must find room and every node can write.
        beside = next(folder for folder in run_folder.parents if folder.is_dir())
        self.folder = beside / f".dry-run-{uuid.uuid4().hex[:8]}"
        self.checkpoint_bytes = 0
        if isinstance(data, RolloutDataModule):
            unshaped = Shaping(False, None, False)
            data.dynamic_sampling = replace(data.dynamic_sampling, shaping=unshaped, extra=0, judged_by=None)

    def run(self) -> list[str]:
        """What it saw, in lines."""
        own_folder = self.folder  # the others take rank 0's, and leave it to rank 0
        log.addFilter(_is_news)
        try:
            self._fit(1, "an iteration, a validation and a save")
            self._fit(2, "a resume, an iteration and a rollback")
        except torch.OutOfMemoryError as error:
            raise UsageError(
                f"The dry run ran out of memory: {first_line(error):.120} Lower model.micro_batch_tokens or the "
                "engine's share, or set model.gradient_checkpointing."
            ) from error
        finally:
            log.removeFilter(_is_news)
            shutil.rmtree(own_folder, ignore_errors=True)
        self._require_right_weights()
        return self._findings()

    def _fit(self, iteration: int, what: str) -> None:
        module, callbacks, make_trainer = self.build()
        if isinstance(module, RLHFModule):
            module.algorithm = replace(module.algorithm, critic_warmup_iterations=0)
        callbacks = [self.monitor, *_for_dry_run(for_task(callbacks, task_of(module)))]
        trainer = make_trainer(
            default_root_dir=self.folder, max_steps=iteration, callbacks=callbacks, **_TRAINER_OPTIONS
        )
        if trainer.is_global_zero:
            print(f"Dry run: {what}.", file=sys.stderr, flush=True)
        self._stretch(module)
        trainer.fit(module, datamodule=self.data, ckpt_path="last")
        self.folder = trainer.run_folder.path
        files = trainer.run_folder.checkpoint_path(iteration).glob("*")
        self.checkpoint_bytes = ranks.on_rank_zero(lambda: sum(file.stat().st_size for file in files))

    def _stretch(self, module: Module) -> None:
        data = self.data
        data.prepare(module)
        if isinstance(data, RolloutDataModule):
            by_length = sorted(measured_prompts(data), key=lambda p: -len(p.ids))
            data.sampling = replace(data.sampling, stop_ids=frozenset(), stop_strings=())
        else:
            encode, rows = data.encoder, measured_rows(data)
            by_length = sorted(rows, key=lambda row: -sum(len(each.ids) for each in encode(row)))
        size, kind = data.train_batches.size, type(data.train_batches)
        data.train_batches = kind(list(islice(cycle(by_length), size)) * 2, size, seed=0, shuffle=False)

    def _require_right_weights(self) -> None:
        seen = self.monitor
        if seen.weights_after[0] == seen.weights_before[0]:
            raise UsageError("In the dry run, an iteration left the weights as they were. Raise the learning rate.")
        if seen.weights_before[1] != seen.weights_at_end[0]:
            raise UsageError("In the dry run, the resumed weights were not the saved ones.")
        if seen.weights_at_end[1] != seen.weights_before[0]:
            raise UsageError("In the dry run, a rollback did not bring back the starting weights.")

    def _findings(self) -> list[str]:
        peaks = ranks.gather(lambda: self.monitor.peaks)
        sampling, training = (gib(max(peak[phase] for peak in peaks)) for phase in ("sampling", "training"))
        while_sampling = f"{sampling} while sampling, " * isinstance(self.data, RolloutDataModule)
        return [
            *(f"Iteration {number}: {_summed_up(each)}." for number, each in enumerate(self.monitor.metrics, 1)),
            f"Peak memory of a rank: {while_sampling}{training} while training.",
            "An update changed the weights, a resume brought back the saved ones, and a rollback the first.",
            f"A checkpoint takes {gib(self.checkpoint_bytes)}.",
        ]


def _summed_up(metrics: dict[str, float]) -> str:
    seconds = f"{metrics['time/iteration']:.1f} s"
    if "train/loss" in metrics:
        return f"{seconds}, train/loss {metrics['train/loss']:.3g}"
    return f"{seconds}, responses of {metrics['response/length']:.0f} tokens, kl/engine {metrics['kl/engine']:.2g}"


def _for_dry_run(callbacks: list[Callback]) -> list[Callback]:
    """The config's stability callbacks only watch, which finds a misspelt metric. Any other may write anywhere."""
    watchers = [callback for callback in callbacks if isinstance(callback, StabilityCallback)]
    store = next((each.snapshots.store for each in watchers if isinstance(each, Rollback)), None)
    for callback in watchers:
        callback.warn_only = True
    # Without one in the config, the least that a rollback needs.
    weights_only, storage = (not store.with_optimizer, store.storage) if store else (True, "disk")
    return [*watchers, Rollback(f"{ITERATION} > 1", weights_only=weights_only, storage=storage, name=_OWN_ROLLBACK)]


def _is_news(record: logging.LogRecord) -> bool:
    """The staged rollback would read like a fault of the run."""
    return getattr(getattr(record, "event", None), "callback", None) != _OWN_ROLLBACK
