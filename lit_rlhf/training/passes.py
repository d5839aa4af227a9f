"""One attempt at a rank's micro-batches: one after the other, or through a pipeline.

A rank that runs out of memory goes on with empty micro-batches, since the others need its weights.
"""

import gc
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch.utilities.memory import is_out_of_cpu_memory
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from lit_rlhf.models.call_trace import CallTrace, pipeline_context
from lit_rlhf.models.layout import Sequences
from lit_rlhf.models.network import Network
from lit_rlhf.parallel.dims import ParallelDims
from lit_rlhf.parallel.lockstep import Lockstep
from lit_rlhf.parallel.pipeline import Relay, Slot, run_stages
from lit_rlhf.training.gradient_memory import make_gradients
from lit_rlhf.training.micro_batches import MicroBatches


class Result(NamedTuple):
    """What a function makes of one micro-batch."""

    outputs: Sequence[Tensor] = ()  # [rows, T] each
    loss: Tensor | None = None  # this micro-batch's share of the whole
    metrics: Mapping[str, Tensor] = {}  # likewise shares


Compute = Callable[[Sequences, Any], Result]


@dataclass
class Attempt:
    """This rank's results stay on the device until the last micro-batch, so that none waits for the host."""

    network: Network
    micro_batches: MicroBatches
    compute: Compute
    backpropagate: Callable[[Tensor], None]
    lockstep: Lockstep
    dims: ParallelDims
    failed_step: int | None = None
    outputs: list[Tensor] = field(default_factory=list)
    sums: dict[str, Tensor] = field(default_factory=dict)

    def run(self) -> None:
        for step in range(len(self.micro_batches)):
            self._sync_if_last(step)
            self._try(step, partial(self._pass, step), self._empty_pass)
            if self.failed_step is not None and not self.dims.is_sharded:
                break

    def summary(self) -> tuple[int | None, dict[str, float]]:
        return self.failed_step, {name: float(value) for name, value in self.sums.items()}

    def _pass(self, step: int) -> None:
        """The graph ends with this call, or its nodes would cut up the memory that the next pass needs."""
        if step == 0 and len(self.micro_batches) > 1 and torch.is_grad_enabled() and not self.dims.is_sharded:
            make_gradients(self.network)
        result = self.compute(*self.micro_batches[step])
        self._backward(result.loss)
        self._keep(step, result)

    def _empty_pass(self) -> None:
        self._backward(self.compute(*self.micro_batches.empty).loss)

    def _backward(self, loss: Tensor | None) -> None:
        if loss is not None and torch.is_grad_enabled():
            self.backpropagate(loss)

    def _keep(self, step: int, result: Result) -> None:
        self.outputs.append(self.micro_batches.flatten(step, [output.detach() for output in result.outputs]))
        self.sums |= {name: value + self.sums.get(name, 0.0) for name, value in result.metrics.items()}

    def _sync_if_last(self, step: int) -> None:
        """Under hybrid sharding, only the sum crosses between the copies."""
        if isinstance(self.network, FSDPModule):
            self.network.set_requires_all_reduce(step == len(self.micro_batches) - 1)

    def _try(self, step: int, work: Callable[[], None], on_no_tokens: Callable[[], None]) -> None:
        """Both must make the same collectives."""
        self.lockstep.begin_pass(step)
        if self.failed_step is not None:
            with self.lockstep.standing_in():
                on_no_tokens()
            return
        try:
            work()
        except (RuntimeError, MemoryError) as error:
            if not (_is_out_of_memory(error) and self.lockstep.can_catch_up()):
                raise
            self.failed_step = step
        if self.failed_step is not None:  # only outside `except` has the traceback let go of the activations
            self._drop_results()
            gc.collect()
            if self.dims.is_sharded:
                with self.lockstep.standing_in(), self.lockstep.catching_up():
                    on_no_tokens()

    def _drop_results(self) -> None:
        self.outputs, self.sums = [], {}


class PipelinedAttempt(Attempt):
    """Other micro-batches' passes come between one's forward pass and its backward pass."""

    def run(self) -> None:
        self._losses: dict[int, Tensor | None] = {}
        self._trace = CallTrace.of(lambda: self.compute(*self.micro_batches.empty))
        with self._trace.sharing_tied_heads():
            run_stages(self, len(self.micro_batches), self.dims)

    def slots(self, step: int) -> list[Slot]:
        return self._trace.slots(self.micro_batches.sequences(step))

    def forward(self, step: int, relay: Relay) -> None:
        self._try(step, partial(self._forward, step, relay), partial(self._stand_in, is_backward=False))

    def backward(self, step: int) -> None:
        self._sync_if_last(step)
        self._try(step, lambda: self._backward(self._losses.pop(step)), partial(self._stand_in, is_backward=True))

    def _forward(self, step: int, relay: Relay) -> None:
        with pipeline_context(relay):
            result = self.compute(*self.micro_batches[step])
        self._losses[step] = result.loss
        self._keep(step, result)

    def _stand_in(self, is_backward: bool) -> None:
        """A backward pass needs a graph, from a forward pass that the other ranks do not make."""
        sequences, columns = self.micro_batches.empty
        relay = Relay(self._trace.slots(sequences), self.dims)
        with pipeline_context(relay), self.lockstep.alone() if is_backward else nullcontext():
            loss = self.compute(sequences, columns).loss
        if is_backward:
            relay.room_for_gradients()
            self._backward(loss)

    def _drop_results(self) -> None:
        super()._drop_results()
        self._losses.clear()


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or is_out_of_cpu_memory(error)
