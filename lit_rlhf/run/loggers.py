"""Gives Lightning's loggers their place in the run folder, where a resume finds them again.

Lightning has no public way to move a logger that exists, so this sets their private attributes.
"""

import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger

from lit_rlhf.errors import UsageError, first_line, warn
from lit_rlhf.history.files import write_atomically
from lit_rlhf.history.secrets import masked
from lit_rlhf.run.uploads import finish, tables_in_background

UNSET = "."  # WandbLogger's default save_dir
WANDB_ID_FILE = "wandb/run_id"
_LIGHTNINGS_NAME = "lightning_logs"

# TensorBoardLogger gets the same default, or `--trainer.logger TensorBoardLogger` would need a second flag.
# A subclass cannot give it one: the short name would then mean two classes.
_init: Any = TensorBoardLogger.__init__
if len(_init.__defaults__) == _init.__code__.co_argcount - 2:
    _init.__defaults__ = (UNSET, *_init.__defaults__)


class LoggingTrainer(Trainer):
    """Places its loggers as `fit` begins: the folder's name is final only then, and no hook comes early enough."""

    def fit(self, *args: Any, **kwargs: Any) -> None:
        folder = Path(self.default_root_dir)
        with ExitStack() as runs:
            for logger in self.loggers if self.is_global_zero else ():
                # One that the user has opened already stays as it is.
                if isinstance(logger, TensorBoardLogger) and logger._experiment is None:
                    _place_tensorboard(logger, folder)
                elif isinstance(logger, WandbLogger) and logger._experiment is None:
                    runs.enter_context(_wandb_run(logger, folder))
            super().fit(*args, **kwargs)


def _place_tensorboard(logger: TensorBoardLogger, folder: Path) -> None:
    if logger.save_dir == UNSET:
        logger._root_dir = str(folder)
        logger._name = "tensorboard" if logger.name == _LIGHTNINGS_NAME else logger.name
        logger._version = "" if logger._version is None else logger._version
    elif logger._version is None:  # in a folder of many runs, a number would be a new one at each resume
        logger._version = folder.name


def _start_wandb(logger: WandbLogger) -> Any:
    """An outage must not cost a requeued job its place. Once it has started, wandb retries by itself."""
    import wandb

    try:
        return logger.experiment
    except wandb.errors.CommError as error:
        if "timed out" not in str(error).lower():  # it retries an outage until then, and a refusal not at all
            raise
        warn("Weights & Biases cannot be reached, so this run logs offline. Upload it later with `wandb sync`.")
    wandb.teardown()  # the failed start still holds the run's id
    logger._wandb_init["mode"] = "offline"
    return logger.experiment


@contextmanager
def _wandb_run(logger: WandbLogger, folder: Path) -> Iterator[None]:
    import wandb

    if wandb.run is not None:  # the user's own, which Lightning joins
        yield
        return
    options, id_file = logger._wandb_init, folder / WANDB_ID_FILE
    if options["dir"] in (UNSET, None):
        options["dir"] = logger._save_dir = str(folder)
    if options["project"] == _LIGHTNINGS_NAME:
        options["project"] = logger._project = "lit-rlhf"
    if options.get("anonymous", "") is None:
        del options["anonymous"]  # wandb warns of it, even so
    options["name"] = options["name"] or os.environ.get("WANDB_NAME") or folder.name
    earlier_id = id_file.read_text(errors="ignore").strip("\0 \n") if id_file.exists() else None
    options["id"] = options["id"] or os.environ.get("WANDB_RUN_ID") or earlier_id or secrets.token_hex(4)
    command = sys.argv
    try:
        sys.argv = [masked(word) for word in command]  # wandb uploads it
        run = _start_wandb(logger)
    except wandb.Error as error:
        raise UsageError(
            f"Weights & Biases did not start: {masked(first_line(error))} Run `wandb login`, or set WANDB_MODE=offline."
        ) from error
    finally:
        sys.argv = command
    exit_code = 1
    try:
        id_file.parent.mkdir(exist_ok=True)
        write_atomically(id_file, run.id.encode())
        with tables_in_background(logger):
            yield
        exit_code = 0
    finally:
        finish(run, exit_code)  # or the process's next run would be logged as part of this one
        logger._experiment = None
