"""Ends all ranks when one fails, with that one's cause.

A rank that waits in a collective cannot be told through another, so the news goes through the store
that the ranks met at, and a thread on each looks there.
"""

import os
import sys
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist

from lit_rlhf.errors import UsageError, first_line
from lit_rlhf.parallel import ranks

POLL_SECONDS = 0.5
GRACE_SECONDS = 20.0  # for a rank to come to the error by itself, and so close its files and loggers


class FailureWatch:
    def __init__(
        self, is_winding_up: Callable[[], bool], on_news: Callable[[], None], on_abort: Callable[[UsageError], None]
    ) -> None:
        """Every rank must make one. Both hooks are called from its thread.

        `on_news` comes when every rank can be left to end by itself, and `on_abort` before one that has not is ended.
        """
        self._is_winding_up, self._on_news, self._on_abort = is_winding_up, on_news, on_abort
        run = ranks.on_rank_zero(lambda: uuid.uuid4().hex)  # torchrun's store may outlast a failed attempt
        self._store = dist.PrefixStore(f"lit_rlhf/failure/{run}", dist.group.WORLD.get_group_store())  # type: ignore[union-attr]
        self._rank, self._world_size = ranks.rank(), ranks.world_size()
        self.cause: str | None = None
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="failure-watch", daemon=True)
        self._thread.start()

    def report(self, error: BaseException) -> str | None:
        """Tell the others, and stay until they have heard. Returns another rank's cause, if that came first."""
        kind = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
        own = f"Rank {self._rank} failed: {kind}{first_line(error)}"
        with suppress(RuntimeError):  # the store went with rank 0
            self._store.compare_set("cause", "", own)
            deadline = time.monotonic() + GRACE_SECONDS
            while self._store.add("heard", 0) < self._world_size and time.monotonic() < deadline:
                time.sleep(0.05)
        return None if self.cause == own else self.cause

    def close(self) -> None:
        self._done.set()
        self._thread.join(GRACE_SECONDS)

    def _watch(self) -> None:
        try:
            while not self._store.check(["cause"]):
                if self._done.wait(POLL_SECONDS):
                    return
            self.cause = self._store.get("cause").decode()
            self._on_news()
            self._store.add("heard", 1)
        except RuntimeError:
            self.cause = self.cause or "Rank 0 was killed, or cannot be reached."
        if not self._done.wait(GRACE_SECONDS) and not self._is_winding_up():
            try:
                print(f"error: {self.cause!r}", file=sys.stderr, flush=True)
                self._on_abort(UsageError(self.cause))
            finally:
                os._exit(1)
