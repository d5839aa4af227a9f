"""Runs a user's functions for one episode or environment, under a time limit."""

import asyncio
import inspect
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any

from lit_rlhf.errors import warn
from lit_rlhf.tools.main_thread import MainThreadQueue

_Jobs = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]


class TimeLimitError(Exception):
    """Unlike a `TimeoutError`, it is not one that the function itself raised."""


class Worker:
    """Blocking functions share one thread, since what one of them opens, such as SQLite, may be bound to it.

    The thread is a daemon, which an executor's is not, so that a tool that hangs cannot keep the process alive.
    With `main_thread` they run in the trainer's, where nothing can keep a time limit.
    """

    def __init__(self, main_thread: MainThreadQueue | None = None) -> None:
        self.main_thread = main_thread
        self.was_interrupted = False  # a function was given up halfway, and may still be running
        self._jobs: _Jobs | None = None

    async def __call__(self, function: Callable[[], Any], seconds: float | None) -> Any:
        is_async = inspect.iscoroutinefunction(function)
        limit = asyncio.timeout(seconds if is_async or self.main_thread is None else None)
        try:
            async with limit:
                result = function() if is_async else await self._in_thread(function)
                # OpenEnv's results can be awaited or not, so only a real coroutine is.
                return await result if inspect.iscoroutine(result) else result
        except SystemExit as error:
            raise RuntimeError(f"it called exit({error.code})") from error
        except (TimeoutError, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            if isinstance(error, TimeoutError) and not limit.expired():
                raise
            self.was_interrupted, self._jobs = True, None  # later calls get a thread that is not stuck
            if limit.expired():
                if not is_async:
                    warn(
                        "A blocking call ran out of time, and goes on in its thread. Run endless code in a subprocess."
                    )
                raise TimeLimitError(f"no result within {seconds:g} s") from None
            if task and not task.cancelling():
                raise RuntimeError("it was cancelled") from error
            raise

    async def _in_thread(self, function: Callable[[], Any]) -> Any:
        outcome: Future[Any] = Future()
        if self.main_thread is not None:
            self.main_thread.put(partial(_run, function, outcome))
            return await asyncio.wrap_future(outcome)
        if self._jobs is None:
            self._jobs = SimpleQueue()
            Thread(target=_serve, args=[self._jobs], daemon=True).start()
            weakref.finalize(self, self._jobs.put, None)
        self._jobs.put((function, outcome))
        return await asyncio.wrap_future(outcome)


def _serve(jobs: _Jobs) -> None:
    while job := jobs.get():
        _run(*job)
        del job  # or it would keep its environment alive


def _run(function: Callable[[], Any], outcome: Future[Any]) -> None:
    if not outcome.set_running_or_notify_cancel():
        return
    try:
        outcome.set_result(function())
    except SystemExit as error:
        outcome.set_exception(RuntimeError(f"it called exit({error.code})"))
    except StopIteration as error:  # which no future of asyncio's can hold
        outcome.set_exception(RuntimeError(repr(error)))
    except KeyboardInterrupt:  # the user's, in the trainer's thread
        raise
    except BaseException as error:
        outcome.set_exception(error)
