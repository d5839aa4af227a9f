"""Where episodes, on their event loop, leave requests for the thread that drives the engine."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Condition, Thread

from lit_rlhf.engines.feeds import Ticket

Place = tuple[int, int]  # the number of an episode's batch in the run, and its row there
MOST_THREADS = 4096  # for `asyncio.to_thread`, whose usual 32 would queue a batch's blocking tools
_CLOSING_SECONDS = 5.0
_HOPS = 8  # passes of the loop, within which an answered or new episode makes its next request


class EpisodeLoop:
    """One event loop for the run, as a tool's client may be bound to it.

    It has a thread, so that tools go on while the engine works, and since a notebook has a loop of its own.
    """

    def __init__(self) -> None:
        runner, self._closing = asyncio.Runner(loop_factory=asyncio.new_event_loop), asyncio.Event()
        self.loop, self._thread = runner.get_loop(), Thread(target=self._serve, args=[runner], daemon=True)
        self.loop.set_default_executor(ThreadPoolExecutor(MOST_THREADS))
        self._thread.start()

    def catch_up(self) -> None:
        """Wait until the episodes have done all that they can do at once, however busy the machine is."""

        async def hop() -> None:
            for _ in range(_HOPS):
                await asyncio.sleep(0)

        asyncio.run_coroutine_threadsafe(hop(), self.loop).result()

    def close(self) -> None:
        """Cancel all that still runs."""
        self.loop.call_soon_threadsafe(self._closing.set)
        self._thread.join(_CLOSING_SECONDS)

    def _serve(self, runner: asyncio.Runner) -> None:
        with runner:
            runner.run(self._closing.wait())


class Inbox:
    def __init__(self, most_playing: float) -> None:
        self._changed, self._most_playing = Condition(), most_playing
        self._waiting: list[tuple[Place, Ticket]] = []
        self._unfinished = 0  # episodes

    def put(self, place: Place, ticket: Ticket) -> None:
        with self._changed:
            self._waiting.append((place, ticket))
            self._changed.notify()

    def count_episodes(self, change: int) -> None:
        with self._changed:
            self._unfinished += change
            self._changed.notify()

    def wake(self) -> None:
        self.count_episodes(0)

    def wait_for_any(self, seconds: float, is_over: Callable[[], bool]) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or is_over(), seconds)
            return bool(self._waiting)

    def wait_for_all(self, seconds: float, is_over: Callable[[], bool]) -> None:
        def is_full() -> bool:
            return len(self._waiting) >= min(self._unfinished, self._most_playing)

        with self._changed:
            self._changed.wait_for(lambda: is_full() or is_over(), seconds)

    def take(self, oldest_batch_only: bool) -> list[Ticket]:
        """In the order of their episodes, and not of their coming. Those that were cancelled are dropped."""
        with self._changed:
            waiting = sorted(self._waiting, key=lambda entry: entry[0])
            count = sum(not oldest_batch_only or batch == waiting[0][0][0] for (batch, _), _ in waiting)
            self._waiting = waiting[count:]
        return [ticket for _, ticket in waiting[:count] if ticket.completion.set_running_or_notify_cancel()]
