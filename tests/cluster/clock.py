"""Turns the operations that a rank runs on the fake device into seconds, at an H100's published rates.

A kernel takes as long as its matrix products or its memory traffic, whichever is longer. FSDP2's own streams and
events decide what overlaps: transfers run beside kernels, one at a time on each link, and slow none of them down.
Kernels never overlap each other. The host's time, latencies and caches are left out.
"""

from collections import Counter

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.cluster.device import BACKEND, NAME

# NVIDIA's figures for the H100 SXM: without sparsity, and for links in each direction.
FLOPS = {torch.bfloat16: 989e12, torch.float32: 67e12}
MEMORY, NVLINK, PCIE = 3.35e12, 450e9, 64e9  # bytes a second

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "wait_tensor"}
_FILLS = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_OVERWRITES = {"copy_", "_foreach_copy_", "fill_", "zero_"}
_LOOKUPS = {"embedding", "gather", "index", "index_select"}
_FSDP_COPIES = ["all_gather_copy_in", "_foreach_copy_", "split_with_sizes_copy", "chunk_cat"]
_PURPOSES = dict.fromkeys(_FSDP_COPIES, "FSDP2's copies")
_PURPOSES |= dict.fromkeys(["_foreach_norm", "_foreach_mul_", "_fused_adamw_"], "clipping and Adam")


class Clock(TorchDispatchMode):
    def __init__(self, ranks):
        super().__init__()
        self.ranks = ranks
        self.seconds = Counter()  # by kind, as if nothing overlapped
        self.traffic = Counter()  # the seconds of memory traffic, by what it serves
        self.overlapped = 0.0
        self._link_is_free = Counter()

    def __enter__(self):
        self._start = BACKEND.main.time
        return super().__enter__()

    def __exit__(self, *error):
        self.overlapped += BACKEND.main.time - self._start
        return super().__exit__(*error)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back as operations on this rank's shards
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if func.namespace != "prim" and not func.is_view and name not in _ALLOCATIONS:
            self._count(func, name, args, kwargs or {}, result)
        return result

    def _count(self, func, name, args, kwargs, result):
        tensors = _tensors((args, kwargs, result))
        if not any(tensor.device.type == NAME for tensor in tensors):
            return
        if "c10d" in func.namespace:
            # In a ring, a rank sends all but its own share of the whole tensor, and twice that to all-reduce.
            share, whole = min(each.nbytes for each in tensors), max(each.nbytes for each in tensors)
            sent = 2 * whole * (1 - 1 / self.ranks) if "allreduce" in name.replace("_", "") else whole - share
            self._transfer("collectives", sent / NVLINK)
        elif name in ("_to_copy", "copy_") and len({tensor.device for tensor in tensors}) > 1:
            self._transfer("host transfers", result.nbytes / PCIE)
        else:
            flops = _flops(name, args)
            self._kernel(name, flops and flops / FLOPS[tensors[0].dtype], _bytes(func, name, args, kwargs, result))

    def _kernel(self, name, arithmetic, size):
        waiting = max(size / MEMORY - arithmetic, 0)
        self.seconds.update({"arithmetic": arithmetic, "memory traffic": waiting})
        self.traffic[_PURPOSES.get(name, "layers and head")] += waiting
        for stream in {BACKEND.current, BACKEND.main}:  # one on another stream takes the device from the main one
            stream.time += arithmetic + waiting

    def _transfer(self, link, seconds):
        stream = BACKEND.current
        stream.time = self._link_is_free[link] = max(stream.time, self._link_is_free[link]) + seconds
        self.seconds[link] += seconds


def _flops(name, args):
    """Of matrix products alone. Attention is causal, and its backward pass has five products to the forward's two."""
    if name in ("mm", "bmm", "addmm", "addmm_"):
        left, right = args[-2:]
        return 2 * left.numel() * right.shape[-1]
    if name == "_grouped_mm":  # each row meets one expert
        return 2 * args[0].numel() * args[1].shape[-1]
    if name.startswith(("_scaled_dot_product", "_varlen_attn")):
        is_backward = name.endswith("backward")
        query, key = args[is_backward : is_backward + 2]
        lengths = [each for each in args if type(each) is int]
        queries, keys = lengths[:2] if "varlen" in name else (query.shape[2], key.shape[2])
        return (10 if is_backward else 4) * query.numel() * (keys - queries / 2)
    return 0


def _bytes(func, name, args, kwargs, result):
    """Read and written."""
    if name in _FILLS:
        return _size(result)
    if name in _LOOKUPS:
        return 2 * _size(result)
    if name == "all_gather_copy_in":
        return 2 * _size(args[0])
    if name == "scatter_add_":
        return 3 * _size(args[-1])
    given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
    changed = {each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write}
    if name == "_fused_adamw_":
        changed -= {"grads"}
    unread = changed if name in _OVERWRITES else {"out"}
    read = [value for argument, value in given.items() if argument not in unread]
    return _size(read) + _size([given.get(argument) for argument in changed] or result)


def _tensors(values):
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def _size(values):
    """A broadcast tensor is read once."""
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in _tensors(values))
