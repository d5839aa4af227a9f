"""Turns a signal into a wish, which the run grants between iterations, on all ranks together."""

import logging
import os
import signal
import subprocess
import threading
from contextlib import suppress
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment

from lit_rlhf.errors import first_line
from lit_rlhf.lightning_internals import cluster_environment
from lit_rlhf.parallel import ranks

log = logging.getLogger("lit_rlhf")


class StopSignals:
    """Lightning's own handlers save or communicate at once, in the middle of whatever collective is running."""

    def __init__(self) -> None:
        self._received = 0
        self._requeues_on: signal.Signals | None = None

    def listen(self, trainer: Trainer) -> None:
        """Call this after Lightning has set its handlers. It puts the earlier ones back as it ends."""
        cluster = cluster_environment(trainer)
        slurm = cluster if isinstance(cluster, SLURMEnvironment) else None
        warning = slurm.requeue_signal if slurm else getattr(signal, "SIGUSR1", None)
        self._requeues_on = warning if slurm and slurm.auto_requeue else None
        if threading.current_thread() is threading.main_thread():
            for number in filter(None, (signal.SIGTERM, signal.SIGINT, warning)):
                signal.signal(number, self._note)

    def agreed(self) -> signal.Signals | None:
        """One that any rank has received. Every rank must ask."""
        number = max(ranks.gather(lambda: self._received))
        return signal.Signals(number) if number else None

    def requeue(self, received: signal.Signals, would_resume: bool) -> None:
        """Ask SLURM to start the job again, if that is what the signal was for."""
        if received != self._requeues_on:
            return
        if not would_resume:  # it would start afresh, and run out of time again, for ever
            log.warning("The job is not requeued, which takes --trainer.default_root_dir and --ckpt_path last.")
            return
        array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
        job = f"{array}_{task}" if array else os.environ.get("SLURM_JOB_ID", "")
        try:
            subprocess.run(["scontrol", "requeue", job], check=True, timeout=60)
        except (OSError, subprocess.SubprocessError) as error:
            log.warning("SLURM did not requeue job %s: %s", job, first_line(error))

    def _note(self, number: int, _: Any) -> None:
        if number == signal.SIGINT == self._received:
            raise KeyboardInterrupt
        if not self._received and ranks.rank() == 0:
            again = " Press Ctrl-C again to give it up." if number == signal.SIGINT else ""
            with suppress(OSError):  # not `print`, which this handler may have interrupted
                os.write(2, f"\nFinishing this iteration, to save it.{again}\n".encode())
        self._received = number
