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


class Itinerary:
    """The networks that a function calls for each micro-batch, in order."""

    def __init__(self) -> None:
        self.calls: list[Call] = []

    @classmethod
    def of(cls, function: Callable[[], object]) -> Self:
        """From a call of it in which no layer runs."""
        with following(itinerary := cls()):
            function()
        return itinerary

    def slots(self, sequences: Sequences) -> list[Slot]:
        return [
            Slot((*lay_out(sequences).inputs["input_ids"].shape, *stage.cuts.trailing_shape), learns)
            for stage, lay_out, learns in self.calls
        ]

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Around all micro-batches."""
        with ExitStack() as stack:
            for stage in dict.fromkeys(call.stage for call in self.calls):
                learns = any(call.learns for call in self.calls if call.stage is stage)
                stack.enter_context(stage.sharing_tied_head(learns))
            yield


_followed: ContextVar[Itinerary | Relay] = ContextVar("followed")


@contextmanager
def following(way: Itinerary | Relay) -> Iterator[None]:
    """Inside, networks note their calls in an itinerary, or trade their states with a relay."""
    token = _followed.set(way)
    try:
        yield
    finally:
        _followed.reset(token)


def followed() -> Itinerary | Relay:
    if (way := _followed.get(None)) is None:
        raise UsageError("Under pipeline parallel no rank has a whole network, so call it through the module's runner.")
    return way


@torch.no_grad()
def through_stages(read: Callable[[Sequences], Tensor], sequences: Sequences, dims: ParallelDims) -> Tensor:
    """What `read` gives for one micro-batch, on every rank."""
    work = _OnePass(read, sequences, Itinerary.of(lambda: read(sequences)))
    with work.itinerary.opened():
        run_stages(work, 1, dims)
    return dims.from_stage(dims.pipeline_size - 1, work.result)


@dataclass
class _OnePass:
    read: Callable[[Sequences], Tensor]
    sequences: Sequences
    itinerary: Itinerary

    def slots(self, step: int) -> list[Slot]:
        return self.itinerary.slots(self.sequences)

    def forward(self, step: int, relay: Relay) -> None:
        with following(relay):
            self.result = self.read(self.sequences)

    def backward(self, step: int) -> None:
        """There is none."""
