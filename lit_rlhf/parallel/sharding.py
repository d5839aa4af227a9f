"""Puts a loaded model on its devices: FSDP2, applied from outside, one block at a time."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from lightning.fabric.utilities import suggested_max_num_workers
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module

from lit_rlhf.parallel.grid import Grid
from lit_rlhf.parallel.staging import unstage


def place(root: nn.Module, grid: Grid, tensor_plan: Mapping[nn.Module, ParallelStyle] | None = None) -> None:
    """Shard each transformer block on its own, and the rest with `root`. Only one of them is ever whole.

    The rest holds the embedding and the output head, which may be tied and so must share a group.
    """
    if not grid.is_sharded:
        root.to(grid.device)
        return
    if grid.cpu_offload:
        _take_share_of_cores()
    remaining, options = dict(tensor_plan or {}), _fsdp_options(grid)
    for group in (*blocks(root), root):
        unstage(group.modules())
        if not any(parameter.requires_grad for parameter in root.parameters()):
            _drop_master_weights(group, grid.dtype)
        for layer in [layer for layer in group.modules() if layer in remaining]:
            parallelize_module(layer, grid.tensor_mesh, remaining.pop(layer), src_data_rank=None)
        fully_shard(group, **options)


def _fsdp_options(grid: Grid) -> dict[str, Any]:
    options: dict[str, Any] = {"mesh": grid.fsdp_mesh, "reshard_after_forward": True}
    if grid.dtype != torch.float32:
        options["mp_policy"] = MixedPrecisionPolicy(param_dtype=grid.dtype, reduce_dtype=torch.float32)
    if grid.cpu_offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=grid.device.type != "cpu")
    return options


def _take_share_of_cores() -> None:
    """For Adam on the host. torchrun leaves each rank one thread."""
    if torch.get_num_threads() == 1 and "LOCAL_WORLD_SIZE" in os.environ:
        torch.set_num_threads(suggested_max_num_workers(int(os.environ["LOCAL_WORLD_SIZE"])))


def blocks(root: nn.Module) -> list[nn.Module]:
    """Inner ones first."""
    parts = list(root.modules())
    names = {name for part in parts for name in getattr(part, "_no_split_modules", None) or ()}
    found = [part for part in reversed(parts) if type(part).__name__ in names]
    if not found:
        stacks = [part for part in parts if isinstance(part, nn.ModuleList)]
        found = list(max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=[]))
    return [block for block in found if not any(isinstance(part, nn.Embedding) for part in block.modules())]


def _drop_master_weights(group: nn.Module, dtype: torch.dtype) -> None:
    """Parameters only: rotary frequencies and other buffers need their precision."""
    for parameter in group.parameters():
        if parameter.is_floating_point() and parameter.dtype != dtype:
            parameter.data = parameter.data.to(dtype)
