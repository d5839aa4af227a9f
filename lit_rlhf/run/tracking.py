"""Gives the loggers what Lightning does not: the config, the score before training, and some responses.

Both loggers get every metric by iteration, which in W&B is `trainer/global_step`, and the config. They get 16 responses
as `rollouts` at the first, every tenth and the last iteration. Each event is a point in `events/ACTION` and an entry in
`events/reason`, and in W&B also an alert. Lightning's other loggers get the metrics, the config and those points.

Their files go to `wandb/` and `tensorboard/` in the run folder, unless you set `save_dir`. The run has the folder's
name, in the W&B project `lit-rlhf`. A resume continues the same run, whose id is in `wandb/run_id`. Iterations that are
repeated appear twice in W&B, and are replaced in TensorBoard. Offline, each start writes a folder of its own under that
id, for `wandb sync`.

If W&B's server does not answer at the start, the run logs offline, with a warning. A later outage holds up no
iteration. The end of a run waits up to 2 minutes for tables and 2 for all else; `WANDB_FINISH_TIMEOUT` sets other
seconds, from wandb 0.27 on.
"""

import re
import textwrap
import time
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger

from lit_rlhf.history.config import flatten, parse_config
from lit_rlhf.history.responses import prompt_text
from lit_rlhf.report.words import number, visible
from lit_rlhf.rollout import Rollout, response_rows
from lit_rlhf.run.reporter import warn_on_failure

TABLE_EVERY = 10  # iterations
TABLE_ROWS = 16
_MARKDOWN = re.compile(r"[\\`*_|<>&!\[\]]")


class Tracking(Callback):
    """Only rank 0 logs."""

    def __init__(self, config: str | None) -> None:
        self.config = config
        self._has_begun = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._has_begun = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._has_begun or not trainer.is_global_zero:
            return
        self._has_begun = True
        for logger in trainer.loggers:
            if isinstance(logger, TensorBoardLogger):
                # Lightning also writes through tensorboardX.
                with warn_on_failure("tell TensorBoard where the run begins"):
                    _forget_from(logger, trainer.global_step + 1 if trainer.ckpt_path else 0)
                if self.config:
                    logger.experiment.add_text("config", textwrap.indent(self.config, "    "), trainer.global_step)
            if self.config:
                with warn_on_failure(f"give the config to {type(logger).__name__}"):
                    logger.log_hyperparams(flatten(parse_config(self.config)))

    on_sanity_check_start = on_train_start

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning takes validation before training for a mere check, and logs none of it.
        if trainer.sanity_checking and trainer.loggers:
            logged = trainer.callback_metrics
            scores = {name: float(value) for name, value in logged.items() if name != "step"}
            for logger in trainer.loggers if trainer.is_global_zero else ():
                logger.log_metrics(scores, step=trainer.global_step)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        step = trainer.global_step
        is_due = step == 1 or step % TABLE_EVERY == 0 or trainer.should_stop
        if is_due and trainer.loggers and trainer.is_global_zero and isinstance(batch, Rollout):
            with warn_on_failure("log a table of responses"):
                _log_table(trainer, response_rows(batch, batch.examples, step))


def _forget_from(logger: TensorBoardLogger, step: int) -> None:
    """Tells TensorBoard to drop what a killed run wrote after its last checkpoint."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog

    restart = Event(step=step, wall_time=time.time(), session_log=SessionLog(status=SessionLog.START))
    logger.experiment._get_file_writer().add_event(restart)  # which reopens one that an earlier `fit` has closed


def _log_table(trainer: Trainer, rows: list[dict[str, Any]]) -> None:
    rows = rows[:: max(len(rows) // TABLE_ROWS, 1)][:TABLE_ROWS]
    rows = [row | {"prompt": visible(prompt_text(row["prompt"])), "response": visible(row["response"])} for row in rows]
    columns, cells = list(rows[0]), [list(row.values()) for row in rows]
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            logger.log_table("rollouts", columns, cells, step=trainer.global_step)
        elif isinstance(logger, TensorBoardLogger):
            lines = (" | ".join(map(_as_markdown, line)) for line in [columns, ["---"] * len(columns), *cells])
            logger.experiment.add_text("rollouts", "\n".join(lines), trainer.global_step)


def _as_markdown(cell: Any) -> str:
    text = number(cell) if isinstance(cell, float) else str(cell)
    return _MARKDOWN.sub(lambda found: f"&#{ord(found[0])};", text).replace("\n", "<br>")
