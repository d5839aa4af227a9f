"""The private parts of Lightning's trainer and module that this package touches. A test holds each of them."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.accelerators import cuda
from lightning.pytorch.loops.evaluation_loop import RestartStage
from lightning.pytorch.plugins.environments import ClusterEnvironment


def is_attached(module: LightningModule) -> bool:
    """Whether it has a trainer. The public property raises if not."""
    return module._trainer is not None


def cluster_environment(trainer: Trainer) -> ClusterEnvironment:
    """The one that Lightning found or was given. A strategy for one process does not keep it."""
    return trainer._accelerator_connector.cluster_environment


def keep_cublas_workspaces() -> None:
    """Lightning frees them before and after each run, though a live vLLM's CUDA graphs still point at them."""
    cuda._clear_cuda_memory = torch.cuda.empty_cache


def count_iteration(trainer: Trainer) -> None:
    """Advance `global_step` by one. Left to itself, Lightning counts each optimizer's every step."""
    progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
    progress.increment_ready()
    progress.increment_completed()


def validation_follows(trainer: Trainer) -> bool:
    """In `on_train_batch_end`: whether validation runs before the next batch."""
    fetcher = trainer.fit_loop._data_fetcher
    assert fetcher is not None
    epoch_loop = trainer.fit_loop.epoch_loop
    return epoch_loop._should_check_val_fx(fetcher) and not epoch_loop.val_loop.skip


def repeat_validation(trainer: Trainer) -> None:
    """In `on_train_start` of a resume: if the saved iteration was due a validation, it runs first, and whole."""
    val_loop = trainer.fit_loop.epoch_loop.val_loop
    val_loop.batch_progress.reset()
    val_loop._restart_stage = RestartStage.RESTARTED_MID_EVALUATION


def forget_fetched_batch(trainer: Trainer) -> None:
    """Before a save after an error: a batch that never finished must not count as its epoch's last."""
    progress: Any = trainer.fit_loop.epoch_loop.batch_progress
    progress.is_last_batch = progress.current.processed == trainer.num_training_batches
