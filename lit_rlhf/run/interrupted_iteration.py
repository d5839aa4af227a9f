"""Makes up for what an error cut off between an iteration's updates and the end of its validation."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_rlhf.errors import warn
from lit_rlhf.lightning_internals import repeat_validation
from lit_rlhf.parallel import ranks
from lit_rlhf.run.reporter import warn_on_failure


class InterruptedIteration(Callback):
    """Such an iteration is saved, so it needs its row and its validation too.

    It stands between the user's callbacks and `recorder`, which comes after them so as to see what they log.
    """

    def __init__(self, recorder: Callback) -> None:
        self.recorder = recorder
        self._unrecorded: tuple[int, Any, int] | None = None  # the step before the batch, the batch, and its index
        self._owes_validation = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._unrecorded, self._owes_validation = None, False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._owes_validation:
            repeat_validation(trainer)
        self._owes_validation = False

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._unrecorded = trainer.global_step, batch, batch_idx

    def on_train_batch_end(self, *_: Any) -> None:
        self._unrecorded = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._owes_validation = trainer.validating
        if self._unrecorded is None:
            return
        (step, batch, batch_idx), self._unrecorded = self._unrecorded, None
        if trainer.global_step > step and (trainer.world_size == 1 or ranks.is_shared(exception)):
            self._owes_validation = True
            with warn_on_failure("record the last iteration"):
                self.recorder.on_train_batch_end(trainer, pl_module, None, batch, batch_idx)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._owes_validation and trainer.enable_validation:  # Lightning skips the loop of a run that is at its end
            warn(
                f"An error left the last iteration, {trainer.global_step}, without its validation. "
                "`lit-rlhf validate --ckpt_path last` gives the score."
            )

    @property
    def state_key(self) -> str:
        return "Unfinished"  # as stored checkpoints have it

    def state_dict(self) -> dict[str, Any]:
        return {"owes_validation": True} if self._owes_validation else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._owes_validation = state_dict["owes_validation"]
