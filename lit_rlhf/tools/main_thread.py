"""Blocking tools that only work one at a time in the main thread, which is where TRL calls them."""

import inspect
import sqlite3
from collections import deque
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

_PROCESS_WIDE = {"alarm", "setitimer", "redirect_stdout", "redirect_stderr", "chdir"}


class MainThreadQueue:
    """Work for the trainer's thread, which does it while it waits for a batch."""

    def __init__(self) -> None:
        self.waiting: deque[Callable[[], None]] = deque()
        self.wake: Callable[[], None] = lambda: None

    def put(self, call: Callable[[], None]) -> None:
        self.waiting.append(call)
        self.wake()

    def run(self) -> None:
        while self.waiting:
            self.waiting.popleft()()


def main_thread_dependency(tool: Callable[..., Any]) -> str | None:
    """What binds a blocking tool to the main thread, in its own code or in that of its file which it names."""
    if inspect.iscoroutinefunction(tool):
        return None
    home = inspect.unwrap(tool).__globals__
    methods = dict(inspect.getmembers(type(tool.__self__), inspect.isfunction)) if inspect.ismethod(tool) else {}
    reached = [tool.__code__, inspect.unwrap(tool).__code__]
    for code in reached:  # which grows meanwhile
        for name in _names_in(code):
            value = methods.get(name, home.get(name))
            if name in _PROCESS_WIDE:
                return name
            if isinstance(value, sqlite3.Connection | sqlite3.Cursor):
                return f"the SQLite connection {name}"
            helper = inspect.unwrap(value) if inspect.isfunction(value) else None
            if inspect.isfunction(helper) and helper.__globals__ is home and helper.__code__ not in reached:
                reached.append(helper.__code__)
    return None


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
