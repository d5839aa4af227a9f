"""Takes tokens to the ranks that hold their experts, and brings the results back. It knows no model."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lit_rlhf.parallel.lockstep import Participant

# From rows [n, hidden] and each one's expert [n], counted from this rank's first, to the experts' outputs.
Compute = Callable[[Tensor, Tensor], Tensor]


class _Counts(NamedTuple):
    sent: Tensor  # rows for each expert of each rank
    received: Tensor  # rows from each rank for each expert here


class TokenDispatcher(Participant):
    """One layer's. The ranks of `group` hold equal runs of the experts, and must all make the same calls."""

    def __init__(self, group: dist.ProcessGroup, experts: int, gradient_factor: float) -> None:
        """The gradient of the experts' weights, and no other, is multiplied by `gradient_factor`."""
        self.group, self.experts, self.gradient_factor = group, experts, gradient_factor
        self._agreed: dict[tuple[int, bool], _Counts] = {}

    def __call__(self, states: Tensor, chosen: Tensor, compute: Compute) -> Tensor:
        """[tokens, hidden] and each token's experts, [tokens, k] -> their outputs, [tokens, k, hidden]"""
        order, counts = chosen.flatten().argsort(stable=True), self._agree_on(chosen.flatten())
        outgoing, incoming = rows_by_rank(counts, self.group.size(), chosen.numel())
        dispatch, combine = partial(self._send, outgoing, incoming), partial(self._send, incoming, outgoing)

        rows = _AllToAll.apply(
            states.index_select(0, order // chosen.shape[1]), dispatch, combine, 1 / self.gradient_factor
        )
        if self.stands_in:
            experts = chosen.new_zeros(len(rows))
        else:
            own = torch.arange(self.experts, device=chosen.device) % (self.experts // self.group.size())
            experts = own.repeat_interleave(counts.received, output_size=len(rows))
        if len(rows):
            rows = compute(rows, experts)
        else:  # FSDP2 needs a gradient from every rank
            rows = compute(nn.functional.pad(rows, (0, 0, 0, 1)), chosen.new_zeros(1))[:0]
        rows = _AllToAll.apply(rows, combine, dispatch, self.gradient_factor)
        return rows.index_select(0, order.argsort()).unflatten(0, chosen.shape)

    def _agree_on(self, choices: Tensor) -> _Counts:
        """A rank that ran out of memory keeps to what it has announced, for which the others have made room."""
        sent = choices.new_zeros(self.experts).index_add_(0, choices, torch.ones_like(choices))
        counts, turn = _Counts(sent, torch.zeros_like(sent)), (self.step, torch.is_grad_enabled())
        if self.stands_in:
            counts = self._agreed.get(turn, counts)
        self._agreed[turn] = counts
        if self.joins():
            dist.all_to_all_single(counts.received, counts.sent, group=self.group)
        return counts

    def _send(self, outgoing: list[int], incoming: list[int], rows: Tensor) -> Tensor:
        """A rank that stands in sends zeros and keeps its own rows, so that it computes nothing for the others."""
        sent = rows.new_zeros(sum(outgoing), rows.shape[1]) if self.stands_in else rows.contiguous()
        received = rows.new_empty(sum(incoming), rows.shape[1])
        if self.joins():
            dist.all_to_all_single(received, sent, incoming, outgoing, self.group)
        return rows.clone() if self.stands_in else received


def rows_by_rank(counts: _Counts, ranks: int, total: int) -> list[list[int]]:
    """How many rows go to each rank, and how many come from each. The host waits for them.

    `total` is the rows that this rank sends. Only a simulation needs it, whose fake tensors hold no counts.
    """
    return torch.stack(counts).view(2, ranks, -1).sum(-1).tolist()


class _AllToAll(torch.autograd.Function):
    """torch's differentiable all-to-all would not let a rank that ran out of memory catch up."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, send: Callable[[Tensor], Tensor], send_back: Callable[[Tensor], Tensor], factor: float
    ) -> Tensor:
        ctx.send_back, ctx.factor = send_back, factor
        return send(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.send_back(grad).mul_(ctx.factor), None, None, None
