"""Room for a network's gradient, which several micro-batches then add to."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor, nn


def make_gradients(network: nn.Module) -> None:
    """Made in a backward pass, they would lie scattered through the memory that the next pass needs."""
    lacking = [each for each in network.parameters() if each.requires_grad and each.grad is None]
    if lacking and all(each.is_cpu and each.is_contiguous() and each.dtype == torch.float32 for each in lacking):
        sizes = [each.numel() for each in lacking]
        parts = _zeros_in_huge_pages(sum(sizes)).split(sizes)
        gradients = [part.view_as(each).data for part, each in zip(parts, lacking, strict=True)]
    else:
        gradients = [torch.zeros_like(each) for each in lacking]
    for parameter, gradient in zip(lacking, gradients, strict=True):
        parameter.grad = gradient


def _zeros_in_huge_pages(count: int) -> Tensor:
    """The system maps these ten times as fast as small pages, and they leave no holes in the heap."""
    try:
        block = mmap.mmap(-1, 4 * count, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError from error
    with suppress(AttributeError, OSError):  # only Linux has them
        block.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(block, dtype=torch.float32)
