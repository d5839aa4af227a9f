"""Carries the episodes' requests to the engine, in the trainer's thread or beside it."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Event, Thread

import torch

from lit_rlhf.engines import Request, Sampling
from lit_rlhf.engines.dispatch import Dispatcher, PendingRequest
from lit_rlhf.parallel import ranks
from lit_rlhf.sampling.episode_loop import EpisodeLoop
from lit_rlhf.sampling.request_queue import RequestQueue

IDLE_SECONDS = 0.02  # after which the dispatcher gets its turn, with or without new requests
_CLOSING_SECONDS = 60.0


class EngineDriver:
    """`replica` is the number of neighbouring ranks that hold one engine, and must give it the same requests."""

    def __init__(
        self, dispatcher: Dispatcher, queue: RequestQueue, episodes: EpisodeLoop, replica: int, device: torch.device
    ) -> None:
        self.dispatcher, self.queue, self.episodes, self.replica, self.device = (
            dispatcher,
            queue,
            episodes,
            replica,
            device,
        )
        self.version = 0  # of the engine's weights; it changes only while the driver is stopped
        self.failure: Future[None] = Future()  # of the thread
        self._stopping = Event()
        self._thread: Thread | None = None

    def run_until(self, is_over: Callable[[], bool]) -> None:
        if self.replica > 1:
            self._run_pooled(is_over)
        while not is_over():
            self.dispatcher.advance(self._take(is_over))

    def start(self) -> None:
        """Go on in a thread, which makes no collective."""
        if self._thread is not None and self._thread.is_alive():
            return
        self._stopping.clear()
        self._thread = Thread(target=self._run_beside, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Leave the engine idle. Requests that were cut short come again once the driver runs."""
        self._join(None)
        if self.failure.done():
            self.failure.result()
        self.dispatcher.abort()

    def close(self) -> None:
        self._join(_CLOSING_SECONDS)
        self.dispatcher.close()

    def _join(self, seconds: float | None) -> None:
        self._stopping.set()
        self.queue.wake()
        if self._thread is not None:
            self._thread.join(seconds)

    def _run_beside(self) -> None:
        try:
            if self.device.type != "cpu":
                torch.accelerator.set_device_index(self.device)
            with torch.no_grad():
                self.run_until(self._stopping.is_set)
        except BaseException as error:
            self.failure.set_exception(error)
            self.queue.wake()

    def _run_pooled(self, is_over: Callable[[], bool]) -> None:
        """All ranks go round together, however many turns their own episodes take."""
        first = ranks.rank() - ranks.rank() % self.replica
        incoming: list[PendingRequest] = []
        own: list[PendingRequest] = []

        def advance_and_offer() -> tuple[bool, list[tuple[Request, Sampling]]]:
            self.dispatcher.advance(incoming)
            own[:] = self._take(is_over)
            return is_over(), [(pending.request, pending.sampling) for pending in own]

        while True:
            offers = ranks.gather(advance_and_offer)
            if all(is_done for is_done, _ in offers):
                return
            incoming = []
            for rank in range(first, first + self.replica):
                incoming += own if rank == ranks.rank() else [PendingRequest(*asked) for asked in offers[rank][1]]

    def _take(self, is_over: Callable[[], bool]) -> list[PendingRequest]:
        if not (self.dispatcher.has_work or self.queue.wait_for_any(IDLE_SECONDS, is_over)):
            return []
        self.episodes.catch_up()  # so that, with no tool to wait for, the batches do not depend on timing
        patience = self.dispatcher.patience
        self.queue.wait_for_all(patience, is_over)
        incoming = [] if is_over() else self.queue.take(oldest_batch_only=bool(patience))
        for pending in incoming:
            pending.version = self.version
        return incoming
