"""Joins the networks' stages to the pipeline, without a word to the function that calls the networks.

Every stage runs that function on every micro-batch. On all but the last, a network hands its hidden states on and
returns zeros, so only the last stage's results mean anything.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from lit_rlhf.errors import UsageError
from lit_rlhf.models.layout import Layout, Sequences
from lit_rlhf.models.stage import Stage
from lit_rlhf.parallel.dims import ParallelDims
from lit_rlhf.parallel.pipeline import Relay, Slot, run_stages


class Call(NamedTuple):
    stage: Stage
    lay_out: Callable[[Sequences], Layout]
    learns: bool


class CallTrace:
    """The networks that a function calls for each micro-batch, in order."""

    def __init__(self) -> None:
        self.calls: list[Call] = []

    @classmethod
    def of(cls, function: Callable[[], object]) -> Self:
        """From a call of it in which no layer runs."""
        with pipeline_context(trace := cls()):
            function()
        return trace

    def slots(self, sequences: Sequences) -> list[Slot]:
        return [
            Slot((*lay_out(sequences).inputs["input_ids"].shape, *stage.partition.trailing_shape), learns)
            for stage, lay_out, learns in self.calls
        ]

    @contextmanager
    def sharing_tied_heads(self) -> Iterator[None]:
        """Around all micro-batches."""
        with ExitStack() as stack:
            for stage in dict.fromkeys(call.stage for call in self.calls):
                learns = any(call.learns for call in self.calls if call.stage is stage)
                stack.enter_context(stage.sharing_tied_head(learns))
            yield


_context: ContextVar[CallTrace | Relay] = ContextVar("pipeline_context")


@contextmanager
def pipeline_context(context: CallTrace | Relay) -> Iterator[None]:
    """Inside, networks note their calls in a trace, or trade their states with a relay."""
    token = _context.set(context)
    try:
        yield
    finally:
        _context.reset(token)


def current_pipeline_context() -> CallTrace | Relay:
    if (context := _context.get(None)) is None:
        raise UsageError("Under pipeline parallel no rank has a whole network, so call it through the module's runner.")
    return context


@torch.no_grad()
def through_stages(read: Callable[[Sequences], Tensor], sequences: Sequences, dims: ParallelDims) -> Tensor:
    """What `read` gives for one micro-batch, on every rank."""
    work = _OnePass(read, sequences, CallTrace.of(lambda: read(sequences)))
    with work.trace.sharing_tied_heads():
        run_stages(work, 1, dims)
    return dims.from_stage(dims.pipeline_size - 1, work.result)


@dataclass
class _OnePass:
    read: Callable[[Sequences], Tensor]
    sequences: Sequences
    trace: CallTrace

    def slots(self, step: int) -> list[Slot]:
        return self.trace.slots(self.sequences)

    def forward(self, step: int, relay: Relay) -> None:
        with pipeline_context(relay):
            self.result = self.read(self.sequences)

    def backward(self, step: int) -> None:
        """There is none."""
