"""The callback that watches a dry run: weights, metrics, time and peak memory."""

import gc
import threading
from typing import Any

import psutil
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.fsdp import local
from lit_rlhf.rollout import Rollout

ITERATION = "dry_run/iteration"
_POLL_SECONDS = 0.01


class DryRunMonitor(Callback):
    """It serves both trainers of a dry run, and so its lists have an entry for each."""

    def __init__(self) -> None:
        self.weights_before: list[int] = []
        self.weights_after: list[int] = []  # the updates, and not a rollback
        self.weights_at_end: list[int] = []
        self.metrics: list[dict[str, float]] = []
        self.peaks = {"sampling": 0, "training": 0}  # bytes, on this rank
        self._phase: str | None = None
        self._done = threading.Event()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        gc.collect()  # the first trainer's models, which the DataModule has held until now

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        self.weights_before.append(_checksum(pl_module))
        self._phase, self._device, self._done = "sampling", trainer.strategy.root_device, threading.Event()
        if hasattr(trainer.datamodule, "engine"):
            self._measure_before_rest(trainer.datamodule.engine)
        if self._device.type == "cpu":  # on a GPU, allocators keep what they took until the phase ends
            threading.Thread(target=self._poll, args=[self._done], daemon=True).start()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._measure()
        self._phase = "training"
        pl_module.log(ITERATION, trainer.global_step + 1.0)
        if isinstance(batch, Rollout) and batch.shaped_scores is not None:
            # Responses that were forced to run on may all score alike, and then no weight would move.
            scores = torch.rand(len(batch), generator=torch.Generator().manual_seed(trainer.global_step))
            batch.shaped_scores.copy_(scores)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._measure()
        self._phase = None  # validation samples next, and is no part of training
        self._done.set()
        self.weights_after.append(_checksum(pl_module))
        self.metrics.append({name: float(value) for name, value in trainer.callback_metrics.items()})

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.weights_at_end.append(_checksum(pl_module))

    def on_exception(self, *_: Any) -> None:
        self._done.set()

    def _measure_before_rest(self, engine: Any) -> None:
        """vLLM gives its memory back as it rests, which is before any hook."""

        def rest() -> None:
            self._measure()
            type(engine).rest(engine)

        engine.rest = rest

    def _poll(self, done: threading.Event) -> None:
        while not done.wait(_POLL_SECONDS):
            self._measure()

    def _measure(self) -> None:
        """On a GPU all that is in use, since torch does not count what vLLM and NCCL hold."""
        if self._device.type == "cuda":
            free, total = torch.cuda.mem_get_info(self._device)
            used = total - free
        else:
            used = psutil.Process().memory_info().rss
        if phase := self._phase:
            self.peaks[phase] = max(self.peaks[phase], used)


def _checksum(module: Any) -> int:
    """Of the result's trained weights on all ranks. It changes with any bit of them."""
    trained = (local(p.detach()) for p in module.trained_network.parameters() if p.requires_grad)
    own = hash(tuple(int(weight.contiguous().view(torch.int32).sum(dtype=torch.int64)) for weight in trained))
    return hash(tuple(ranks.gather(lambda: own)))
