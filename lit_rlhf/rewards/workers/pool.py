"""Shares calls out to workers, and holds each to its time limit."""

import math
import os
import random
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any

from lit_rlhf.errors import UsageError
from lit_rlhf.rewards.workers.serving import Failure, serve
from lit_rlhf.rewards.workers.supervisor import Supervisor

# A batch that one worker finishes sooner gets no second. So a quick function keeps a single state, and sees its
# calls in order.
_ALONE_SECONDS = 0.5


@dataclass(eq=False)
class _Worker:
    pid: int
    line: Connection
    places: set[int] = field(default_factory=set)  # of the calls that it has in hand
    deadline: float = math.inf


class Workers:
    """Up to `size` processes that call `function`, each on up to `together` arguments at a time if it is async."""

    def __init__(
        self, function: Callable[[Any], Any], size: int, together: int = 1, prepare: Callable[[], None] | None = None
    ) -> None:
        self.function, self.size, self.together, self.prepare = function, size, together, prepare
        self._supervisor: Supervisor | None = None
        self._workers: list[_Worker] = []
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, (self.function, self.size, self.together, self.prepare)

    def open(self) -> Supervisor:
        """Take the copy of this process that workers start from. `map` does, unless it was done before."""
        with self._lock:
            if self._supervisor is None or self._supervisor.owner != os.getpid():
                self._supervisor, self._workers = Supervisor(partial(serve, self.function), self.prepare), []
            return self._supervisor

    def close(self) -> None:
        with self._lock:
            supervisor, self._supervisor, self._workers = self._supervisor, None, []
            if supervisor is not None:
                supervisor.close()

    def map(self, arguments: Sequence[Any], timeout: float) -> list[Any]:
        """Each call's result, or its `Failure`."""
        with self._lock:
            try:
                return self._map(arguments, timeout) if arguments else []
            except BaseException as error:
                self.close()  # or the next batch would get this one's results
                if isinstance(error, EOFError | OSError):
                    raise UsageError(f"The processes that score responses were lost: {error!r}.") from error
                raise

    def _map(self, arguments: Sequence[Any], timeout: float) -> list[Any]:
        self.open()
        places = range(len(arguments))
        waiting = deque(set(places[start : start + self.together]) for start in places[:: self.together])
        results: dict[int, Any] = {}
        grow_at, seed = time.monotonic() + _ALONE_SECONDS, random.getrandbits(31)
        while len(results) < len(arguments):
            while waiting and (worker := self._idle_worker(may_grow=time.monotonic() >= grow_at)):
                worker.places = waiting.popleft()
                calls = [(place, arguments[place]) for place in sorted(worker.places)]
                worker.line.send((seed + calls[0][0], calls))
                worker.deadline = time.monotonic() + timeout

            busy = [worker for worker in self._workers if worker.places]
            wake_at = min(worker.deadline for worker in busy)
            if waiting and len(self._workers) < self.size:
                wake_at = min(wake_at, grow_at)
            ready = wait([worker.line for worker in busy], max(wake_at - time.monotonic(), 0))

            for worker in busy:
                if failure := self._hear(worker, worker.line in ready, results, timeout):
                    if len(worker.places) == 1:
                        results[worker.places.pop()] = failure
                    # Of several, any one may be to blame, so each gets a worker to itself.
                    waiting.extend({place} for place in sorted(worker.places))
        return [results[place] for place in places]

    def _hear(self, worker: _Worker, has_spoken: bool, results: dict[int, Any], timeout: float) -> Failure | None:
        """Take a result if there is one. A worker that died or ran out of time is removed."""
        if has_spoken:
            try:
                place, results[place] = worker.line.recv()
            except (EOFError, ConnectionError):
                return Failure("crashed", f"its process {how_it_ended(self._remove(worker))}")
            worker.places.remove(place)
        elif time.monotonic() >= worker.deadline and not worker.line.poll():
            self._remove(worker)
            return Failure("timeout", f"it took over {timeout:g} s")
        return None

    def _idle_worker(self, may_grow: bool) -> _Worker | None:
        for worker in [worker for worker in self._workers if not worker.places]:
            if not worker.line.poll():
                return worker
            self._remove(worker)  # it has nothing to say, so it has died
        if self._workers and not (may_grow and len(self._workers) < self.size):
            return None
        self._workers.append(_Worker(*self.open().spawn()))
        return self._workers[-1]

    def _remove(self, worker: _Worker) -> int:
        self._workers.remove(worker)
        with worker.line:
            return self.open().kill(worker.pid)


def how_it_ended(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    return f"was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})"


def own_cores(most: int) -> int:
    """This rank's share of the machine's cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    ranks = os.environ.get("LOCAL_WORLD_SIZE") or min(int(os.environ.get("WORLD_SIZE", 1)), 8)
    return max(1, min(cores // int(ranks), most))
