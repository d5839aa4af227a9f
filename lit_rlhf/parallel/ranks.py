"""Collectives that also work in a single process. Every rank must make the same calls."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lit_rlhf.errors import UsageError

T = TypeVar("T")
E = TypeVar("E", bound=BaseException)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def sum_over_ranks(tensor: Tensor) -> Tensor:
    if world_size() == 1:
        return tensor
    total = _where_sendable(tensor).clone()
    dist.all_reduce(total)
    return total.to(tensor.device)


def all_to_all(outgoing: Sequence[Tensor], incoming_sizes: list[int]) -> Tensor:
    """Send each rank its entry, and join what they send here, in their order."""
    if world_size() == 1:
        return outgoing[0]
    sent = _where_sendable(torch.cat(list(outgoing)))
    received = sent.new_empty(sum(incoming_sizes), *sent.shape[1:])
    dist.all_to_all_single(received, sent, incoming_sizes, list(map(len, outgoing)))
    return received.to(outgoing[0].device)


def gather(work: Callable[[], T]) -> list[T]:
    """Do `work` on every rank and return all results. One rank's `UsageError` is raised on all."""
    if world_size() == 1:
        return [work()]
    outcome: T | UsageError
    try:
        outcome = work()
    except UsageError as error:
        outcome = error
    outcomes: list[Any] = [None] * world_size()
    dist.all_gather_object(outcomes, outcome)
    for result in outcomes:
        if isinstance(result, UsageError):
            raise shared(result)
    return outcomes


def on_each(work: Callable[[], T]) -> T:
    """Do `work` on every rank, each of which keeps its own result. One rank's `UsageError` is raised on all."""
    kept: list[T] = []
    gather(lambda: kept.append(work()))
    return kept[0]


def collect(value: T) -> list[T]:
    """Every rank's value on rank 0, and nothing on the others."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size() if rank() == 0 else []
    dist.gather_object(value, values or None)
    return values


def shared(error: E) -> E:
    """Mark an error that every rank is about to raise."""
    vars(error)["is_shared"] = True
    return error


def is_shared(error: BaseException) -> bool:
    """Whether every rank has raised it, so that all can still work together."""
    return bool(getattr(error, "is_shared", False))


def on_rank_zero(work: Callable[[], T]) -> T:
    """Do `work` on rank 0, and give every rank its result or its `UsageError`."""
    results: list[Any] = gather(lambda: work() if rank() == 0 else None)
    return results[0]


def own_share(items: Sequence[T], together: int = 1) -> Sequence[T]:
    """This rank's run of `items`, which may be empty. Each `together` neighbouring ranks get the same one."""
    place, places = rank() // together, world_size() // together
    return items[len(items) * place // places : len(items) * (place + 1) // places]


def join(work: Callable[[], Sequence[T]]) -> list[T]:
    """Every rank's results, one after the other, on all."""
    return [result for share in gather(work) for result in share]


def _where_sendable(tensor: Tensor) -> Tensor:
    """NCCL sends nothing from the host."""
    return tensor.cuda() if tensor.is_cpu and dist.get_backend() == "nccl" else tensor
