"""Keeps an outage of Weights & Biases from holding up an iteration, or the end of a run."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from lightning.pytorch.loggers import WandbLogger

from lit_rlhf.errors import warn
from lit_rlhf.run.reporter import warn_on_failure

FINISH_SECONDS = 120.0  # unless wandb's own `finish_timeout` is set


@contextmanager
def tables_in_background(logger: WandbLogger) -> Iterator[None]:
    """wandb queues metrics, but before it takes a table it asks the server, and waits for the answer."""
    sender, log_table = ThreadPoolExecutor(1, "wandb-tables"), logger.log_table

    def send(*args: Any, **kwargs: Any) -> None:
        with warn_on_failure("send a table to Weights & Biases"):
            log_table(*args, **kwargs)

    vars(logger)["log_table"] = partial(sender.submit, send)
    try:
        yield
    finally:
        del vars(logger)["log_table"]
        wait([sender.submit(lambda: None)], _patience(logger.experiment))  # for the tables ahead of it
        sender.shutdown(wait=False, cancel_futures=True)


def finish(run: Any, exit_code: int) -> None:
    """wandb's `finish_timeout` is not enough: its clock does not start while an alert is still being retried."""
    import wandb

    seconds, folder, gave_up = _patience(run), Path(run.dir).parent, threading.Event()

    def give_up() -> None:
        gave_up.set()
        for child in psutil.Process().children():
            with suppress(psutil.NoSuchProcess):
                if child.name().startswith("wandb-core"):
                    child.terminate()

    timer = threading.Timer(seconds, give_up)
    timer.start()
    try:
        run.finish(exit_code)
    except Exception:
        if not gave_up.is_set():
            raise
    finally:
        timer.cancel()
    if gave_up.is_set():
        with suppress(OSError, SystemExit):  # both tell that its process is gone
            wandb.teardown()
        warn(f"Weights & Biases did not finish in {seconds:g} s. Upload the rest later with `wandb sync {folder}`.")


def _patience(run: Any) -> float:
    return getattr(run.settings, "finish_timeout", 0) or FINISH_SECONDS  # which came with wandb 0.27
