"""Saves checkpoints between iterations, and the policy at the end."""

import logging
import math
import os
import shlex
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from lit_rlhf.errors import EngineError, UsageError, require_positive
from lit_rlhf.lightning_internals import forget_fetched_batch, validation_follows
from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.fsdp import total_norm
from lit_rlhf.parallel.storage import write_on_rank_zero
from lit_rlhf.run.folder import RunFolder
from lit_rlhf.run.randomness import random_state, set_random_state
from lit_rlhf.run.signals import StopSignals

log = logging.getLogger("lit_rlhf")


class Checkpoints(Checkpoint):
    """Saves on schedule, at a new best `val/score`, and on a signal.

    It waits for an iteration's validation, if it has one, so that a resume repeats and skips nothing.
    """

    def __init__(self, folder: RunFolder, every: int, keep: int) -> None:
        require_positive(checkpoint_every=every, keep_checkpoints=keep)
        self.folder, self.every, self.keep = folder, every, keep
        self.signals = StopSignals()
        self.best_step, self.best_score = 0, -math.inf
        self._saved_step = self._rolled_back_at = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and trainer.num_nodes > 1:
            self.folder.require_shared()

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.signals.listen(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.signals.listen(trainer)
        # All ranks go by what rank 0 sees, as a network file system may show each something else.
        held = ranks.on_rank_zero(self.folder.checkpoints)
        if self.folder.checkpoint_path(self.best_step) not in held:  # a branch from another run
            self.best_step, self.best_score = 0, -math.inf
        if self.folder.checkpoint_path(trainer.global_step) in held:
            self._saved_step = trainer.global_step
            self._tidy(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not validation_follows(trainer):
            self._between_iterations(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            return
        score = ranks.on_rank_zero(lambda: float(trainer.callback_metrics.get("val/score", math.nan)))
        # After a rollback, the weights are no longer those that were scored.
        if trainer.global_step > self._rolled_back_at and score > self.best_score:
            self.best_step, self.best_score = trainer.global_step, score
        self._between_iterations(trainer)

    def on_rollback(self, trainer: Trainer, pl_module: LightningModule, step: int) -> None:
        self._rolled_back_at = trainer.global_step
        if self.best_step > step:  # a hacked policy has the top score
            self.best_step, self.best_score = 0, -math.inf

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        # Every rank raises it, and between iterations, so all can take part in a save.
        if isinstance(exception, EngineError) and trainer.state.fn == "fit" and trainer.global_step:
            forget_fetched_batch(trainer)
            self._save(trainer)
            exception.args = (f"{exception} {self._way_on(trainer.global_step)}",)

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call it, as Lightning does."""
        return {"best": (self.best_step, self.best_score), "seed": _seed(), "random": ranks.gather(random_state)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if None not in (state_dict["seed"], _seed()) and state_dict["seed"] != _seed():
            raise UsageError(f"seed_everything was {state_dict['seed']} in this run, and cannot change to {_seed()}.")
        self.best_step, self.best_score = state_dict["best"]
        if ranks.rank() < len(state_dict["random"]):
            set_random_state(state_dict["random"][ranks.rank()])

    def _between_iterations(self, trainer: Trainer) -> None:
        step, received = trainer.global_step, self.signals.agreed()
        if step % self.every == 0 or step == self.best_step or trainer.should_stop or received:
            self._save(trainer)
        if received and not trainer.should_stop:
            if trainer.is_global_zero:
                log.warning("Stopped by %s. %s", received.name, self._way_on(step) if step else "Nothing was trained.")
            # The others wait, as SLURM may end the job when the first of them leaves.
            ranks.on_rank_zero(lambda: self.signals.requeue(received, self.folder.is_resumable))
            raise SystemExit(128 + received)

    def _way_on(self, step: int) -> str:
        place = "" if self.folder.is_named else f"--trainer.default_root_dir {shlex.quote(str(self.folder.path))} "
        return f"Iteration {step} is saved; go on with {place}--ckpt_path last."

    def _save(self, trainer: Trainer) -> None:
        if trainer.global_step == self._saved_step:
            return
        _require_finite(trainer)
        trainer.save_checkpoint(self.folder.checkpoint_path(trainer.global_step), weights_only=False)
        self._saved_step = trainer.global_step
        self._tidy(trainer)

    def _tidy(self, trainer: Trainer) -> None:
        """Only now that the new one is whole."""
        best: Path | None = self.folder.checkpoint_path(self.best_step) if self.best_step else None

        def tidy() -> None:
            self.folder.mark_best(best)
            for old in self.folder.outdated_checkpoints(self.keep):
                if old != best:
                    trainer.strategy.remove_checkpoint(old)

        write_on_rank_zero(tidy, self.folder.path)


class PolicyExport(Callback):
    """Validates after the last iteration, and writes the live weights to `policy/`."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # Lightning validates before it stops on request, but not at a limit.
        if trainer.global_step >= trainer.estimated_stepping_batches:
            trainer.should_stop = True

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        _require_finite(trainer)
        pl_module.save_policy(self.folder.path / "policy")


def _seed() -> str | None:
    return os.environ.get("PL_GLOBAL_SEED")


def _require_finite(trainer: Trainer) -> None:
    if not total_norm(parameter.detach() for parameter in trainer.lightning_module.parameters()).isfinite():
        raise UsageError(
            f"The weights are not finite after iteration {trainer.global_step}, so they were not saved. "
            "Lower the learning rate, or add callbacks/recommended.yaml."
        )
