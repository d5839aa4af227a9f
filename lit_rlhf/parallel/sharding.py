"""Puts a loaded model on its devices: FSDP2, applied from outside, one block at a time."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from lightning.fabric.utilities import suggested_max_num_workers
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module

from lit_rlhf.errors import UsageError
from lit_rlhf.parallel.dims import ParallelDims
from lit_rlhf.parallel.staging import unstage


def place(
    root: nn.Module,
    dims: ParallelDims,
    tensor_plan: Mapping[nn.Module, ParallelStyle] | None = None,
    absent: Collection[nn.Module] = (),
    expert_plan: Mapping[nn.Module, ParallelStyle] | None = None,
) -> None:
    """Shard each transformer block on its own, and the rest with `root`. Only one of them is ever whole.

    The rest holds the embedding and the output head, which may be tied and so must share a group.
    The weights of the `absent` modules are another stage's. Those in `expert_plan` are sharded apart from their block.
    """
    if not dims.is_sharded:
        root.to(dims.device)
        return
    if dims.cpu_offload:
        _take_share_of_cores()
    remaining = dict(tensor_plan or {})
    experts = {part: style for part, style in (expert_plan or {}).items() if part not in absent}
    # All ranks make a mesh together. Below, each stage would first need one between other gathers, or never.
    _ = dims.fsdp_mesh
    if expert_plan:
        _ = dims.expert_mesh
    is_frozen = not any(parameter.requires_grad for parameter in root.parameters())
    for group in (*blocks(root), root):
        unstage(group.modules())
        for part in (part for part in group.modules() if part in absent):
            _blank(part)
            remaining.pop(part, None)
        if group is not root and not list(group.parameters()):
            continue
        if is_frozen:
            _drop_master_weights(group, dims.dtype)
        for layer in [layer for layer in group.modules() if layer in remaining]:
            parallelize_module(layer, dims.tensor_mesh, remaining.pop(layer), src_data_rank=None)
        for part in [part for part in group.modules() if part in experts]:
            _shard_experts(part, experts.pop(part), dims)
        # To cast the root's inputs, FSDP2 would rebuild them token by token, without their images and routing.
        fully_shard(group, **_fsdp_options(dims, casts_inputs=group is not root))


def expert_shard_dim(weight: Tensor, expert_size: int, shard_size: int) -> int:
    """Along which FSDP2 cuts a rank's part of these stacked weights. It must come out even."""
    for dim, size in enumerate((len(weight) // expert_size, *weight.shape[1:])):
        if size % shard_size == 0:
            return dim
    raise UsageError(
        f"With expert_parallel_size {expert_size}, {shard_size} ranks share the same experts, which does not divide "
        f"any side of their weights, {tuple(weight.shape)}. Change expert_parallel_size or shard_size."
    )


def _shard_experts(experts: nn.Module, style: ParallelStyle, dims: ParallelDims) -> None:
    parallelize_module(experts, dims.expert_mesh, style, src_data_rank=None)
    mesh = dims.expert_fsdp_mesh
    options: dict[str, Any] = _fsdp_options(dims, casts_inputs=False) | {"mesh": mesh}
    sizes = dims.expert_size, mesh.shape[-1]
    fully_shard(experts, shard_placement_fn=lambda weight: Shard(expert_shard_dim(weight, *sizes)), **options)


def prefetch_in_order(root: FSDPModule, layers: Sequence[nn.Module]) -> None:
    """For the backward pass. FSDP2 would go by the last forward pass, and forgets that after one backward pass."""
    order = [part for layer in layers for part in reversed([*layer.modules()]) if isinstance(part, FSDPModule)]
    for part, earlier in zip([*order, root], [*order[:1], *order], strict=False):  # the first has nothing to fetch
        part.set_modules_to_backward_prefetch([earlier])


def _blank(module: nn.Module) -> None:
    """Its own tensors keep their shapes, but have no memory and are no longer parameters or buffers."""
    for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
        delattr(module, name)
        setattr(module, name, torch.empty_like(tensor, device="meta", requires_grad=tensor.requires_grad))


def _fsdp_options(dims: ParallelDims, casts_inputs: bool = True) -> dict[str, Any]:
    options: dict[str, Any] = {"mesh": dims.fsdp_mesh, "reshard_after_forward": True}
    if dims.dtype != torch.float32:
        options["mp_policy"] = MixedPrecisionPolicy(dims.dtype, torch.float32, cast_forward_inputs=casts_inputs)
    if dims.cpu_offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=dims.device.type != "cpu")
    return options


def _take_share_of_cores() -> None:
    """For Adam on the host. torchrun leaves each rank one thread."""
    if torch.get_num_threads() == 1 and "LOCAL_WORLD_SIZE" in os.environ:
        torch.set_num_threads(suggested_max_num_workers(int(os.environ["LOCAL_WORLD_SIZE"])))


def keep_with_root(modules: Iterable[nn.Module]) -> None:
    """These have no blocks. They are gathered with the embedding, once a pass, however often they run."""
    for part in (part for module in modules for part in module.modules()):
        vars(part)["stays_with_root"] = True


def blocks(root: nn.Module) -> list[nn.Module]:
    """Inner ones first."""
    parts = [part for part in root.modules() if "stays_with_root" not in vars(part)]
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
