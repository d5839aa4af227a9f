"""The private parts of Lightning's trainer and module that this package touches. A test holds each of them."""

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.environments import ClusterEnvironment


def is_attached(module: LightningModule) -> bool:
    """Whether it has a trainer. The public property raises if not."""
    return module._trainer is not None


def cluster_environment(trainer: Trainer) -> ClusterEnvironment:
    """The one that Lightning found or was given. A strategy for one process does not keep it."""
    return trainer._accelerator_connector.cluster_environment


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


def forget_fetched_batch(trainer: Trainer) -> None:
    """Before a save after a failed fetch: a batch that never ran must not count as its epoch's last."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    progress.is_last_batch = progress.current.ready == trainer.num_training_batches
