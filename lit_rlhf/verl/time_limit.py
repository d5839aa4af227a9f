"""Ends the reading of a script that would take for ever, as one with a pattern that backtracks does."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from lit_rlhf.errors import UsageError

MAX_SECONDS = 5.0  # of CPU time, so neither a busy machine nor a wait for standard input counts


class _OutOfTime(BaseException):
    """No `except` on its way may take it for a fault of the script."""


@contextmanager
def time_limit() -> Iterator[None]:
    def give_up(*_: object) -> NoReturn:
        raise _OutOfTime

    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, MAX_SECONDS)
    try:
        yield
    except _OutOfTime:
        raise UsageError(f"Reading the launch takes over {MAX_SECONDS:g} s. Give its keys as KEY=VALUE.") from None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, earlier)
