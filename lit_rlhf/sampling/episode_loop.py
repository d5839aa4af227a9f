"""The event loop on which all episodes run."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Event, Thread

from lit_rlhf.errors import warn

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
