"""Writes that go on beside training, from a copy on the host."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.fsdp import local
from lit_rlhf.room import free_memory

COPY_SHARE = 1 / 3  # of the free memory; the engine may offload as much again while the copy is there
Write = Future[None]

_unfinished: set[Write] = set()


@runtime_checkable
class SavesInBackground(Protocol):
    """A strategy whose checkpoint can wait for other writes, so that training need not."""

    def save_after(self, writes: Iterable[Write]) -> None: ...


def has_room_to_copy(values: Iterable[Any], ranks_on_node: int) -> bool:
    """Whether every node can hold its ranks' parts of these once more. Every rank must ask."""
    size = sum(local(value).nbytes for value in values if isinstance(value, Tensor))
    return all(ranks.gather(lambda: size * ranks_on_node <= COPY_SHARE * free_memory()))


def start_write(write: Callable[[], None], copies: Iterable[Any] = ()) -> Write:
    """On a thread of its own, which must make no collective in a group that training uses. It uses up `copies`."""

    def write_and_free() -> None:
        try:
            write()
        finally:  # torch leaves them in reference cycles, which may not be collected for hours
            for copy in copies:
                if isinstance(copy, Tensor):
                    local(copy).untyped_storage().resize_(0)

    thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="write")
    started = thread.submit(write_and_free)
    thread.shutdown(wait=False)
    _unfinished.add(started)
    started.add_done_callback(_unfinished.discard)
    return started


def is_writing() -> bool:
    return any(not write.done() for write in _unfinished.copy())


def wait_for_writes() -> None:
    """All that this process has started. It makes no collective and raises nothing, so it may follow an error."""
    wait(_unfinished.copy())
