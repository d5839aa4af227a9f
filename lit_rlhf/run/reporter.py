"""Keeps status.json, and writes report.html when a run ends, however it ends."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_rlhf.errors import UsageError, first_line, warn
from lit_rlhf.history.run import read_run
from lit_rlhf.history.secrets import masked
from lit_rlhf.history.status import State, Status
from lit_rlhf.parallel.strategies import ShardedStrategy
from lit_rlhf.report.page import REPORT_FILE, write_report
from lit_rlhf.run.folder import RunFolder


class Reporter(Callback):
    """Rank 0 works alone here: after an error, the other ranks may be anywhere."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._has_begun = False
        self._planned: int | None = None

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(trainer, trainer.max_steps if trainer.max_steps > 0 else None)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(trainer, planned_iterations(trainer))

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end(trainer, "finished")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if not self._has_begun:  # a start or a resume that was refused leaves the folder as it was
            return
        if isinstance(trainer.strategy, ShardedStrategy):
            exception = trainer.strategy.root_cause(exception)
        if isinstance(exception, KeyboardInterrupt | SystemExit):
            self._end(trainer, "interrupted")
        else:
            kind = "" if isinstance(exception, UsageError) or not str(exception) else f"{type(exception).__name__}: "
            self._end(trainer, "crashed", kind + first_line(exception))

    on_abort = on_exception

    def _begin(self, trainer: Trainer, planned: int | None) -> None:
        self._has_begun, self._planned = True, planned
        if trainer.is_global_zero:
            with warn_on_failure("write the run's status"):
                Status("running", planned).write(self.folder.path)

    def _end(self, trainer: Trainer, state: State, error: str = "") -> None:
        self._has_begun = False
        if trainer.is_global_zero:
            with warn_on_failure("write the report"):
                Status(state, self._planned, masked(error)).write(self.folder.path)
                write_report([read_run(self.folder.path)], self.folder.path / REPORT_FILE)


def planned_iterations(trainer: Trainer) -> int | None:
    """None for a run that only time ends. Every rank must ask."""
    planned = trainer.estimated_stepping_batches
    return int(planned) if 0 < planned < math.inf else None


@contextmanager
def warn_on_failure(task: str) -> Iterator[None]:
    """For what only shows a run, and so must neither end it nor hide the error that did."""
    try:
        yield
    except Exception as error:
        warn(f"Could not {task}: {first_line(error)}")
