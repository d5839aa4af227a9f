"""Calls to servers, many at a time."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from multiprocessing.pool import ThreadPool
from typing import TypeVar

T = TypeVar("T")


def concurrently(
    calls: Sequence[Callable[[], T]],
    at_most: int | None = None,
    meanwhile: Callable[[], None] = lambda: None,
    every: float | None = None,
) -> list[T]:
    """Their results, in order. The first error ends the wait, as does one from `meanwhile`, run `every` seconds."""
    futures: list[Future[T]] = [Future() for _ in calls]
    # Unlike an executor's, this pool's threads let the process end while a stalled server holds them.
    with ThreadPool(max(1, min(len(calls), at_most or len(calls)))) as pool:
        for call, future in zip(calls, futures, strict=True):
            pool.apply_async(call, callback=future.set_result, error_callback=future.set_exception)
        while True:
            done, waiting = wait(futures, every, FIRST_EXCEPTION)
            for future in done:
                future.result()
            if not waiting:
                return [future.result() for future in futures]
            meanwhile()
