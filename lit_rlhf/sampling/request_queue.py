"""Where episodes, on their event loop, leave requests for the thread that drives the engine."""

from collections.abc import Callable
from threading import Condition, current_thread

from lit_rlhf.engines.dispatch import PendingRequest
from lit_rlhf.tools.main_thread import MainThreadQueue

Place = tuple[int, int]  # the number of an episode's batch in the run, and its row there


class RequestQueue:
    """Whenever the thread that made it waits here, it runs the calls in `main_thread`."""

    def __init__(self, most_running: float, main_thread: MainThreadQueue) -> None:
        self._changed, self._most_running = Condition(), most_running
        self._main_thread, self._owner, main_thread.wake = main_thread, current_thread(), self.wake
        self._waiting: list[tuple[Place, PendingRequest]] = []
        self._unfinished = 0  # episodes

    def put(self, place: Place, pending: PendingRequest) -> None:
        with self._changed:
            self._waiting.append((place, pending))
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
        self.wait(lambda: len(self._waiting) >= min(self._unfinished, self._most_running) or is_over(), seconds)

    def wait(self, is_ready: Callable[[], bool], seconds: float | None = None) -> None:
        calls = self._main_thread.waiting if current_thread() is self._owner else ()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: calls or is_ready(), seconds)
            if not calls:
                return
            self._main_thread.run()

    def take(self, oldest_batch_only: bool) -> list[PendingRequest]:
        """In the order of their episodes, and not of their coming. Those that were cancelled are dropped."""
        with self._changed:
            waiting = sorted(self._waiting, key=lambda entry: entry[0])
            count = sum(not oldest_batch_only or batch == waiting[0][0][0] for (batch, _), _ in waiting)
            self._waiting = waiting[count:]
        return [pending for _, pending in waiting[:count] if pending.completion.set_running_or_notify_cancel()]
