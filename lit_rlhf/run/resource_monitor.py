"""Names a disk that is filling, host memory that keeps growing, and a hang, while there is time to act.

- It warns if the disk has no room for another checkpoint, or at the pace of the last 12 iterations will have none
  before the run's end.
- It warns likewise of host memory, for each rank's own process.
- It warns of a hang once a rank has finished no batch for 10 minutes, and for 5 times as long as any took before. It
  says where the rank is: in a reward, or waiting for another rank.
"""

import logging
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import psutil
from lightning.pytorch import Callback, LightningModule, Trainer

from lit_rlhf.errors import warn
from lit_rlhf.parallel.background import is_writing
from lit_rlhf.room import free_disk, free_memory
from lit_rlhf.run.folder import RunFolder
from lit_rlhf.run.reporter import planned_iterations, warn_on_failure

log = logging.getLogger("lit_rlhf")

GIB = 2**30
READINGS = 12  # iterations over which a trend is judged
HORIZON = 1000  # iterations ahead, in a run of unknown length
LEAST_SILENCE, SILENCE_FACTOR = 600.0, 5.0  # seconds; and times the longest wait so far
_PLUMBING = ("torch", "lightning", "concurrent", "asyncio", "multiprocessing", "threading.py", "selectors.py")


class ResourceMonitor(Callback):
    """It only warns. Each rank looks after itself, with no collective, since another may be the one that hangs."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._watchdog: _Watchdog | None = None

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.teardown(trainer, pl_module, "fit")
        self._watchdog = _Watchdog(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._planned, self._told = planned_iterations(trainer), set[str]()
        self._disk_used: deque[float] = deque(maxlen=READINGS)
        self._memory_used: deque[float] = deque(maxlen=READINGS)
        self.on_sanity_check_start(trainer, pl_module)  # a new watchdog, as an iteration takes longer

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.on_validation_batch_end(trainer)
        left = self._planned - trainer.global_step if self._planned else HORIZON
        with warn_on_failure("look at the disk and the memory"):
            if trainer.is_global_zero and not is_writing():  # a draft takes room for a while only
                self._look_at_disk(left)
            self._look_at_memory(left, trainer)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._watchdog is not None:
            self._watchdog.feed()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._watchdog is not None:
            self._watchdog.close()
        self._watchdog = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def _look_at_disk(self, left: int) -> None:
        path, free = self.folder.path, free_disk(self.folder.path)
        self._disk_used.append(-free)
        # An older checkpoint is removed only once the new one is whole.
        needed = sum(file.stat().st_size for last in self.folder.checkpoints()[-1:] for file in last.iterdir())
        advice = "Make room now, and the run goes on."
        if free < needed:
            sizes = f"{free / GIB:.3g} GiB free, and a checkpoint takes {needed / GIB:.3g}"
            self._tell("full", f"The disk of {path} has {sizes}. {advice}")
        elif (lasts := _iterations_until_gone(self._disk_used, free - needed)) < left:
            self._tell(
                "disk", f"The disk of {path} is filling, and has room for about {lasts:.0f} iterations. {advice}"
            )

    def _look_at_memory(self, left: int, trainer: Trainer) -> None:
        self._memory_used.append(psutil.Process().memory_info().rss)
        if (lasts := _iterations_until_gone(self._memory_used, free_memory() / trainer.num_devices)) < left:
            growth = f"rank {trainer.global_rank} keeps growing, to {self._memory_used[-1] / GIB:.3g} GiB"
            advice = "Look for a reward or a callback that keeps what it sees, or stop the run and resume it."
            # The command shows warnings only from a node's first process.
            say = log.warning if trainer.local_rank else warn
            self._tell("memory", f"The host memory of {growth}, and lasts about {lasts:.0f} iterations. {advice}", say)

    def _tell(self, topic: str, message: str, say: Callable[[str], None] = warn) -> None:
        if topic not in self._told:
            self._told.add(topic)
            say(message)


class _Watchdog:
    """A thread that says where this rank is, when it has got no further for far longer than usual."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._watched = trainer, threading.get_ident()
        self._fed, self._longest, self._limit = time.monotonic(), 0.0, 3 * LEAST_SILENCE  # the first may compile
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def feed(self) -> None:
        now = time.monotonic()
        self._fed, self._longest = now, max(self._longest, now - self._fed)
        self._limit = max(LEAST_SILENCE, SILENCE_FACTOR * self._longest)

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(LEAST_SILENCE / 20):
            if (silence := time.monotonic() - self._fed) > self._limit:
                self._limit = 2 * silence
                rank, step = self._trainer.global_rank, self._trainer.global_step
                place = _place(traceback.extract_stack(sys._current_frames().get(self._watched)))
                log.warning("Rank %d has got no further for %.0f s after iteration %d. %s", rank, silence, step, place)


def _place(stack: traceback.StackSummary) -> str:
    own = [frame for frame in stack if set(Path(frame.filename).parts).isdisjoint(_PLUMBING)] or stack
    where = f"{own[-1].name} ({own[-1].filename}, line {own[-1].lineno})"
    if "distributed" in Path(stack[-1].filename).parts:
        return f"It waits for another rank, in {where}."
    is_scoring = any(frame.name == "verdicts" for frame in stack)
    return f"It is in {'a reward, in ' * is_scoring}{where}."


def _iterations_until_gone(used: deque[float], room: float) -> float:
    """By the median growth, which a single checkpoint or snapshot does not move."""
    growths = [later - earlier for earlier, later in pairwise(used)]
    if len(used) < READINGS or sum(growth > 0 for growth in growths) < 0.8 * len(growths):
        return float("inf")
    return room / median(growths)
