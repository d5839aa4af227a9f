"""Moves micro-batches through the stages of a pipeline, on torch's 1F1B schedule. It knows no model."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from lit_rlhf.parallel.dims import ParallelDims


class Slot(NamedTuple):
    """A tensor that passes from each stage to the next."""

    shape: tuple[int, ...]
    learns: bool  # whether a gradient comes back


class Relay:
    """One micro-batch's hidden states and their gradients, at this stage. What is never computed is sent as zeros."""

    def __init__(self, slots: Sequence[Slot], dims: ParallelDims) -> None:
        self.slots, self.dims = slots, dims
        self._inputs = [] if dims.is_first_stage else [self._zeros(slot) for slot in slots]
        self._outputs: list[Tensor] = []
        self._output_gradients: dict[int, Tensor] = {}
        self._taken = 0

    def take(self) -> Tensor | None:
        """The next slot's states from the stage before, if there is one."""
        slot, self._taken = self._taken, self._taken + 1
        return self._inputs[slot].requires_grad_(self.slots[slot].learns) if self._inputs else None

    def hand_on(self, states: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Returns zeros of this shape, for the result. A backward pass through them brings in the next stage's."""
        states, slot, gradients = states.to(self.dims.dtype), len(self._outputs), self._output_gradients
        if states.shape != self.slots[slot].shape:  # the receiver would not notice
            raise RuntimeError(f"The next stage expects states of {self.slots[slot].shape}, not {states.shape}.")
        self._outputs.append(states.detach().contiguous())
        if torch.is_grad_enabled() and not states.requires_grad:  # all weights up to here are frozen
            states = states.detach().requires_grad_()
        return _Handover.apply(states, shape, lambda: gradients.pop(slot))

    def room_for_inputs(self) -> list[Tensor]:
        return self._inputs

    def pop_outputs(self) -> list[Tensor]:
        outputs, self._outputs = self._outputs, []
        return [] if self.dims.is_last_stage else outputs + [self._zeros(slot) for slot in self.slots[len(outputs) :]]

    def room_for_gradients(self) -> list[Tensor]:
        if not self.dims.is_last_stage:
            self._output_gradients.update({at: self._zeros(slot) for at, slot in enumerate(self.slots) if slot.learns})
        return list(self._output_gradients.values())

    def input_gradients(self) -> list[Tensor]:
        learning = [states for states, slot in zip(self._inputs, self.slots, strict=False) if slot.learns]
        return [torch.zeros_like(states) if states.grad is None else states.grad.contiguous() for states in learning]

    def _zeros(self, slot: Slot) -> Tensor:
        return torch.zeros(slot.shape, dtype=self.dims.dtype, device=self.dims.device)


class _Handover(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, shape: tuple[int, ...], gradient: Callable[[], Tensor]) -> Tensor:
        ctx.gradient = gradient
        return states.new_zeros(shape, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None, None]:
        return ctx.gradient(), None, None


class Work(Protocol):
    """What this rank does with each micro-batch."""

    def slots(self, step: int) -> Sequence[Slot]: ...

    def forward(self, step: int, relay: Relay) -> None: ...

    def backward(self, step: int) -> None: ...


def run_stages(work: Work, steps: int, dims: ParallelDims) -> None:
    """Every rank must call it. Where gradients are off, there are only forward passes."""
    stage, count = _Stage(work, steps, dims), max(steps, dims.pipeline_size)  # torch wants a step for each stage
    if torch.is_grad_enabled():  # the work keeps its own losses
        Schedule1F1B(stage, count, lambda *_: torch.zeros(()), scale_grads=False).step(
            target=torch.zeros(count), return_outputs=False
        )
    else:
        Schedule1F1B(stage, count, scale_grads=False).step(return_outputs=False)


class _Stage(PipelineStage):
    """torch's own takes one shape for all micro-batches, has room for all at once, and keeps FSDP2's weights whole."""

    def __init__(self, work: Work, steps: int, dims: ParallelDims) -> None:
        sample, group = torch.zeros(1, device=dims.device), dims.pipeline_group
        super().__init__(nn.Identity(), dims.stage, dims.pipeline_size, dims.device, sample, sample, group=group)
        self.work, self.steps, self.dims = work, steps, dims
        self.relays: dict[int, Relay] = {}

    def get_fwd_recv_ops(self, step: int) -> list[dist.P2POp]:
        self.relays[step] = Relay(self.work.slots(step) if step < self.steps else (), self.dims)
        return self._transfers(dist.irecv, self.relays[step].room_for_inputs(), -1)

    def forward_one_chunk(self, step: int, *_: Any, **__: Any) -> None:  # type: ignore[override]
        if step < self.steps:
            self.work.forward(step, self.relays[step])

    def get_fwd_send_ops(self, step: int) -> list[dist.P2POp]:
        return self._transfers(dist.isend, self.relays[step].pop_outputs(), +1)

    def get_bwd_recv_ops(self, step: int) -> list[dist.P2POp]:
        return self._transfers(dist.irecv, self.relays[step].room_for_gradients(), +1)

    def backward_one_chunk(self, step: int, *_: Any, **__: Any) -> None:  # type: ignore[override]
        if step < self.steps and self.has_backward:
            self.work.backward(step)

    def get_bwd_send_ops(self, step: int) -> list[dist.P2POp]:
        return self._transfers(dist.isend, self.relays.pop(step).input_gradients(), -1)

    def _transfers(self, kind: Callable[..., Any], tensors: Iterable[Tensor], offset: int) -> list[dist.P2POp]:
        return [dist.P2POp(kind, each, group=self.group, group_peer=self.stage_index + offset) for each in tensors]
