"""Where episodes, on their event loop, leave requests for the thread that drives the engine."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Condition, Event, Thread, current_thread

from lit_rlhf.engines.feeds import Ticket
from lit_rlhf.errors import warn
from lit_rlhf.tools.main_thread import Errands

Place = tuple[int, int]  # the number of an episode's batch in the run, and its row there
MOST_THREADS = 4096  # for `asyncio.to_thread`, whose usual 32 would queue a batch's blocking tools
STALL_SECONDS = 30.0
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
        self._closed = Event()
        self._thread.start()
        Thread(target=self._watch, daemon=True).start()

    def catch_up(self) -> None:
        """Wait until the episodes have done all that they can do at once, however busy the machine is."""

        async def hop() -> None:
            for _ in range(_HOPS):
                await asyncio.sleep(0)

        asyncio.run_coroutine_threadsafe(hop(), self.loop).result()

    def close(self) -> None:
        """Cancel all that still runs."""
        self._closed.set()
        self.loop.call_soon_threadsafe(self._closing.set)
        self._thread.join(_CLOSING_SECONDS)

    def _watch(self) -> None:
        answered = Event()
        with suppress(RuntimeError):  # the loop has closed meanwhile
            while True:
                self.loop.call_soon_threadsafe(answered.set)
                if self._closed.wait(STALL_SECONDS):
                    return
                if not answered.is_set():
                    warn(
                        f"An async function has blocked all episodes for {STALL_SECONDS:g} seconds. Use AsyncOpenAI "
                        "in place of OpenAI, and put any other blocking call in asyncio.to_thread."
                    )
                answered.clear()

    def _serve(self, runner: asyncio.Runner) -> None:
        with runner:
            runner.run(self._closing.wait())


class Inbox:
    """Whenever the thread that made it waits here, it runs the `errands`."""

    def __init__(self, most_playing: float, errands: Errands) -> None:
        self._changed, self._most_playing = Condition(), most_playing
        self._errands, self._owner, errands.wake = errands, current_thread(), self.wake
        self._waiting: list[tuple[Place, Ticket]] = []
        self._unfinished = 0  # episodes

    def put(self, place: Place, ticket: Ticket) -> None:
        with self._changed:
            self._waiting.append((place, ticket))
            self._changed.notify_all()

    def count_episodes(self, change: int) -> None:
        with self._changed:
            self._unfinished += change
            self._changed.notify_all()

    def wake(self) -> None:
        self.count_episodes(0)

    def wait_for_any(self, seconds: float, is_over: Callable[[], bool]) -> bool:
        self.wait(lambda: bool(self._waiting) or is_over(), seconds)
        return bool(self._waiting)

    def wait_for_all(self, seconds: float, is_over: Callable[[], bool]) -> None:
        self.wait(lambda: len(self._waiting) >= min(self._unfinished, self._most_playing) or is_over(), seconds)

    def wait(self, is_ready: Callable[[], bool], seconds: float | None = None) -> None:
        errands = self._errands.waiting if current_thread() is self._owner else ()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: errands or is_ready(), seconds)
            if not errands:
                return
            self._errands.run()

    def take(self, oldest_batch_only: bool) -> list[Ticket]:
        """In the order of their episodes, and not of their coming. Those that were cancelled are dropped."""
        with self._changed:
            waiting = sorted(self._waiting, key=lambda entry: entry[0])
            count = sum(not oldest_batch_only or batch == waiting[0][0][0] for (batch, _), _ in waiting)
            self._waiting = waiting[count:]
        return [ticket for _, ticket in waiting[:count] if ticket.completion.set_running_or_notify_cancel()]
