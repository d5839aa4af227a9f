"""Sequence parallel, as in DeepSpeed-Ulysses: each rank takes a part of a packed row.

For attention, the ranks trade their tokens for heads. Each then has the whole row, and needs no other kernel or mask.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import pad

from lit_rlhf.models.segments import Scoring, Segments


def attend_over_ranks(
    attention: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, segments: Segments, scoring: Scoring
) -> Tensor:
    """[1, heads, L / ranks, size] -> [1, L / ranks, heads, size]"""
    group, key_heads = segments.group, key.shape[1]
    ranks, sharing = dist.get_world_size(group), query.shape[1] // key_heads
    # Key-value heads are repeated until the ranks divide them. Blank query heads even out those that share one.
    copies = ranks // math.gcd(ranks, key_heads)
    blanks = -sharing % copies

    def with_blanks(heads: Tensor) -> Tensor:
        return pad(heads.reshape(key_heads, sharing, -1), (0, 0, 0, blanks)).view(-1, *heads.shape[1:])

    def whole_row(heads: Tensor) -> Tensor:
        """[heads, L / ranks, size] -> [1, heads / ranks, L, size]"""
        by_rank = heads.unflatten(0, (ranks, -1)).transpose(1, 2)
        return _Exchange.apply(by_rank, group).flatten(0, 1).transpose(0, 1)[None]

    query, key, value = (part.squeeze(0) for part in (query, key, value))
    query = with_blanks(query) if blanks else query
    key, value = (part.repeat_interleave(copies, dim=0) if copies > 1 else part for part in (key, value))
    if scoring.sinks is not None:
        scoring = scoring._replace(sinks=with_blanks(scoring.sinks).chunk(ranks)[dist.get_rank(group)])

    output = attention(whole_row(query), whole_row(key), whole_row(value), segments, scoring)
    output = _Exchange.apply(output.squeeze(0).unflatten(0, (ranks, -1)), group).transpose(0, 1).flatten(1, 2)
    return output.unflatten(1, (key_heads, -1))[:, :, :sharing].flatten(1, 2).contiguous()[None]


class _Exchange(torch.autograd.Function):
    """Sends each rank its entry along the first dimension. Done twice, it changes nothing."""

    @staticmethod
    def forward(ctx: Any, by_rank: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, received = group, by_rank.new_empty(by_rank.shape)
        dist.all_to_all_single(received, by_rank.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Exchange.apply(grad, ctx.group), None


def assemble(flat: Tensor, own: Tensor, count: int, mesh: DeviceMesh) -> Tensor:
    """Every rank's numbers for its `own` tokens, in one tensor. Only its own carry a gradient. [own] -> [count]"""
    spread = flat.new_zeros(count).index_copy(0, own, flat)
    total = spread.detach().clone()
    dist.all_reduce(total, group=mesh.get_group())
    return total.index_copy(0, own, flat)
