"""Saves checkpoints between iterations, and the policy at the end.

A checkpoint (format version 1) is a folder with the tensors in torch's distributed format, and the rest in
`trainer.pt`. Loading verifies the checksums of both and of the index, and reads only tensors and plain records, so it
runs no code from the file. For a damaged one, the error names the checkpoint to go back to; `--ckpt_path last` never
skips one by itself.

Training waits only while each rank copies its shards to host memory. A thread on each rank then writes the copy and
frees it. Once all ranks have written it and the snapshots that it names, the checkpoint gets its name, `best` and
`last_checkpoint.txt` move, and older ones are removed. This has run on CPUs with gloo, and never on a GPU.

- If the copy would take over a third of a node's free memory, all ranks write without a copy, and training waits. 7B
  PPO on one node needs 492 GiB free.
- If the next checkpoint is due before the last is complete, training waits, so the host holds one copy at most.
- If the write fails, as on a full disk, the run ends on all ranks after its current iteration, with the cause.
- However the run ends, the write is finished first.
- `trainer.save_checkpoint`, from your code or `ModelCheckpoint`, waits for that write and for its own.

The threads talk through a gloo group of their own. If the nodes cannot connect through it, set `GLOO_SOCKET_IFNAME` to
the network interface that joins them.
"""

import logging
import math
import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from lit_rlhf.errors import EngineError, UsageError, require_positive
from lit_rlhf.events import Baseline
from lit_rlhf.lightning_internals import forget_fetched_batch, validation_follows
from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.checkpoints import FolderCheckpoints, InBackground
from lit_rlhf.parallel.fsdp import total_norm
from lit_rlhf.parallel.storage import write_on_rank_zero
from lit_rlhf.report.final_weights import RESULT_FOLDERS, record_final_weights
from lit_rlhf.run.folder import RunFolder
from lit_rlhf.run.randomness import random_state, set_random_state
from lit_rlhf.run.reporter import warn_on_failure
from lit_rlhf.run.signals import StopSignals

log = logging.getLogger("lit_rlhf")


class Checkpoints(Checkpoint):
    """Saves on schedule, at a new best `val/score` or `val/loss`, and on a signal.

    It waits for an iteration's validation, if it has one, so that a resume repeats and skips nothing.
    If the run goes on, it does so while the checkpoint is written.
    """

    def __init__(self, folder: RunFolder, every: int, keep: int) -> None:
        require_positive(checkpoint_every=every, keep_checkpoints=keep)
        self.folder, self.every, self.keep = folder, every, keep
        self.signals = StopSignals()
        self.best_step, self.best_score = 0, -math.inf
        self._saved_step = self._rolled_back_at = 0
        self._can_save = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._can_save = False
        if stage == "fit" and trainer.num_nodes > 1:
            self.folder.require_shared()

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.signals.listen(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.signals.listen(trainer)
        self._can_save = True
        # All ranks go by what rank 0 sees, as a network file system may show each something else.
        held = ranks.on_rank_zero(self.folder.checkpoints)
        if self.folder.checkpoint_path(self.best_step) not in held:  # a branch from another run
            self.best_step, self.best_score = 0, -math.inf
        if self.folder.checkpoint_path(trainer.global_step) in held:
            self._saved_step = trainer.global_step
            write_on_rank_zero(self._tidying(trainer), self.folder.path)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not validation_follows(trainer):
            self._between_iterations(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            return
        score = ranks.on_rank_zero(lambda: _validation_score(trainer))
        # After a rollback, the weights are no longer those that were scored.
        if trainer.global_step > self._rolled_back_at and score > self.best_score:
            self.best_step, self.best_score = trainer.global_step, score
        self._between_iterations(trainer)

    def on_rollback(self, trainer: Trainer, pl_module: LightningModule, step: int) -> None:
        self._rolled_back_at = trainer.global_step
        if self.best_step > step:  # a hacked policy has the top score
            self.best_step, self.best_score = 0, -math.inf

    def on_new_baseline(self, baseline: Baseline) -> None:
        if baseline != "training":  # the old best stays until a validation replaces it
            self.best_score = -math.inf

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Saves the last whole iteration, unless an update has changed the weights since."""
        is_everywhere = trainer.world_size == 1 or isinstance(exception, EngineError) or ranks.is_shared(exception)
        is_whole = self._can_save and not getattr(pl_module, "is_mid_update", not isinstance(exception, EngineError))
        if not (isinstance(exception, Exception) and is_everywhere and is_whole and trainer.global_step):
            return
        with warn_on_failure("save the last whole iteration"):
            forget_fetched_batch(trainer)
            if take_back := getattr(getattr(trainer, "datamodule", None), "take_back_batch", None):
                take_back(trainer.global_step)
            self._save(trainer)
            if isinstance(exception, UsageError):
                exception.args = (f"{exception} {self._way_on(trainer.global_step)}",)
            elif trainer.is_global_zero:
                log.warning(self._way_on(trainer.global_step))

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
        if trainer.should_stop or received:
            self._save(trainer)
        elif step % self.every == 0 or step == self.best_step:
            self._save(trainer, in_background=True)
        else:
            self._finish_saving(trainer, wait=False)
        if received and not trainer.should_stop:
            if trainer.is_global_zero:
                log.warning("Stopped by %s. %s", received.name, self._way_on(step) if step else "Nothing was trained.")
            # The others wait, as SLURM may end the job when the first of them leaves.
            ranks.on_rank_zero(lambda: self.signals.requeue(received, self.folder.is_resumable))
            raise SystemExit(128 + received)

    def _way_on(self, step: int) -> str:
        place = "" if self.folder.is_named else f"--trainer.default_root_dir {shlex.quote(str(self.folder.path))} "
        return f"Iteration {step} is saved; go on with {place}--ckpt_path last."

    def _save(self, trainer: Trainer, in_background: bool = False) -> None:
        is_new = trainer.global_step != self._saved_step
        self._finish_saving(trainer, wait=is_new or not in_background)
        if not is_new:
            return
        self._can_save = False  # a save that fails is not tried again
        _require_finite(trainer)
        path, tidy = self.folder.checkpoint_path(trainer.global_step), self._tidying(trainer)
        if in_background and isinstance(trainer.strategy, FolderCheckpoints):
            trainer.save_checkpoint(path, weights_only=False, storage_options=InBackground(then=tidy))
        else:
            trainer.save_checkpoint(path, weights_only=False)
            write_on_rank_zero(tidy, self.folder.path)
        self._saved_step, self._can_save = trainer.global_step, True

    def _finish_saving(self, trainer: Trainer, wait: bool) -> None:
        if isinstance(trainer.strategy, FolderCheckpoints):
            could_save, self._can_save = self._can_save, False
            trainer.strategy.finish_saving(wait)
            self._can_save = could_save

    def _tidying(self, trainer: Trainer) -> Callable[[], None]:
        """What rank 0 does once this iteration's checkpoint is whole, by when the run may have gone on."""
        step = trainer.global_step
        best: Path | None = self.folder.checkpoint_path(self.best_step) if self.best_step else None

        def tidy() -> None:
            self.folder.mark_saved(step)
            self.folder.mark_best(best)
            for old in self.folder.outdated_checkpoints(self.keep):
                if old != best:
                    trainer.strategy.remove_checkpoint(old)

        return tidy


class PolicyExport(Callback):
    """Validates after the last iteration, and writes the live weights to `policy/` or `reward_model/`."""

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
        pl_module.save_policy(self.folder.path / RESULT_FOLDERS[getattr(pl_module, "trained_role", "actor")])
        write_on_rank_zero(lambda: record_final_weights(self.folder.path, trainer.global_step), self.folder.path)


def _validation_score(trainer: Trainer) -> float:
    logged = trainer.callback_metrics
    return float(logged["val/score"]) if "val/score" in logged else -float(logged.get("val/loss", math.nan))


def _seed() -> str | None:
    return os.environ.get("PL_GLOBAL_SEED")


def _require_finite(trainer: Trainer) -> None:
    if not total_norm(parameter.detach() for parameter in trainer.lightning_module.parameters()).isfinite():
        raise UsageError(
            f"The weights are not finite after iteration {trainer.global_step}, so they were not saved. "
            "Lower the learning rate, or add callbacks/recommended.yaml."
        )
