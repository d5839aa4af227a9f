"""Runs networks over a batch, in micro-batches that fit and keep the ranks equally busy. It knows no algorithm."""

import gc
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch
from lightning.pytorch.utilities.memory import is_out_of_cpu_memory
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from lit_rlhf.batch import Batch
from lit_rlhf.errors import UsageError, warn
from lit_rlhf.models.actor import Actor
from lit_rlhf.models.flops import Flops
from lit_rlhf.models.layout import Sequences
from lit_rlhf.models.network import Network
from lit_rlhf.models.sizing import PassSizes
from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.grid import Grid
from lit_rlhf.parallel.lockstep import Lockstep
from lit_rlhf.training.balance import Load, Packer, Plan
from lit_rlhf.training.gradient_memory import make_gradients
from lit_rlhf.training.micro_batches import MicroBatches

SMALL_CHUNK = 128  # tokens
Columns = TypeVar("Columns")  # a dataclass whose tensors have a value for each token


class Result(NamedTuple):
    """What a function makes of one micro-batch."""

    outputs: Sequence[Tensor] = ()  # [rows, T] each
    loss: Tensor | None = None  # this micro-batch's share of the whole
    metrics: Mapping[str, Tensor] = {}  # likewise shares


class Totals(NamedTuple):
    """The results of all micro-batches of all ranks."""

    outputs: Sequence[Tensor]  # [N] each, and 0 in the rows that were not run
    metrics: dict[str, float]


class OutOfMemoryError(UsageError, torch.OutOfMemoryError):
    """No smaller micro-batch is left to try."""


_TOO_LONG = (
    "The device ran out of memory even with one sequence at a time, of up to {} tokens. Set "
    "model.gradient_checkpointing, raise the strategy's sequence_parallel_size, or lower data.max_new_tokens "
    "(data.max_tokens, outside RL)."
)


class Runner:
    """Every rank must make one, and make the same calls."""

    def __init__(
        self, networks: Sequence[Network], grid: Grid, sizes: PassSizes, backward: Callable[[Tensor], None]
    ) -> None:
        self.grid, self.backward = grid, backward
        self.budget, self._ceiling = sizes.micro_batch_tokens * grid.sequence_size, math.inf
        self._lockstep, self._actors = Lockstep(networks, grid), [each for each in networks if isinstance(each, Actor)]
        self._planned: tuple[Any, Plan] | None = None
        for actor in self._actors:
            actor.chunk_tokens = sizes.logit_chunk_tokens

    @torch.no_grad()
    def forward(
        self,
        network: Network,
        batch: Batch,
        read: Callable[[Sequences], Sequence[Tensor]],
        rows: Sequence[int] | None = None,
    ) -> Sequence[Tensor]:
        """What `read` gives for each token of `rows`, by default all. It runs `network`, or one of the same shape."""
        rows = range(len(batch)) if rows is None else rows
        return self._run(network, batch, rows, None, lambda sequences, _: Result(read(sequences))).outputs

    def forward_backward(
        self,
        network: Network,
        batch: Batch,
        rows: Sequence[int],
        columns: Columns,
        loss: Callable[[Sequences, Columns], Result],
    ) -> Totals:
        """Leave in `network` the gradient of the loss over `rows`. It gets each micro-batch's columns as [rows, T].

        Where gradients are off, as in validation, this only evaluates the loss.
        """
        return self._run(network, batch, rows, columns, loss)

    def _run(self, network: Network, batch: Batch, rows: Sequence[int], columns: Any, compute: "Compute") -> Totals:
        may_retry_lone_sequence, team = True, self.grid.team_size
        while True:
            shapes = (batch.prompts, batch.lengths, network.packing, network.flops)
            packer = Packer(*shapes, ranks.world_size() // team, self.budget, self._ceiling, batch.together)
            plan = self._plan(packer, rows)
            micro_batches = MicroBatches(batch, plan, columns, self.grid)
            attempt = self._attempt(network, micro_batches, compute)
            attempts = ranks.gather(attempt.summary)
            failed = [plan[step][rank // team] for rank, (step, _) in enumerate(attempts) if step is not None]
            if not failed:
                metrics: Counter[str] = Counter()
                for _, sums in attempts[::team]:  # model-parallel ranks have the same numbers
                    metrics.update(sums)
                return Totals(micro_batches.send_back(attempt.outputs), dict(metrics))

            if torch.is_grad_enabled():
                network.zero_grad()
            if divisible := [packer.size(load, Load()) for load in failed if len(load.rows) > batch.together]:
                self._halve_micro_batches(min(divisible))
            elif may_retry_lone_sequence:
                self._shrink_logit_chunks()
                may_retry_lone_sequence = False
            else:
                raise ranks.shared(OutOfMemoryError(_TOO_LONG.format(max(load.longest for load in failed))))

    def _plan(self, packer: Packer, rows: Sequence[int]) -> Plan:
        """Networks that run the same rows one after the other share it. Their costs are nearly in proportion."""
        question = (list(rows), replace(packer, flops=Flops(0, 0, 0)))
        if self._planned is None or self._planned[0] != question:
            self._planned = question, packer.plan(rows)
        return self._planned[1]

    def _attempt(self, network: Network, micro_batches: MicroBatches, compute: "Compute") -> "_Attempt":
        """A rank that runs out of memory goes on with empty micro-batches, since the others need its weights."""
        attempt, steps = _Attempt(), len(micro_batches)
        for step in range(steps):
            if isinstance(network, FSDPModule):  # under hybrid sharding, only the sum crosses between the copies
                network.set_requires_all_reduce(step == steps - 1)
            self._lockstep.begin_pass()
            if attempt.failed_step is not None:
                self._pass(compute, *micro_batches.empty)
                continue
            try:
                if step == 0 and steps > 1 and torch.is_grad_enabled() and not self.grid.is_sharded:
                    make_gradients(network)
                result = self._pass(compute, *micro_batches[step])
                attempt.add(micro_batches.flatten(step, result.outputs), result.metrics)
            except (RuntimeError, MemoryError) as error:
                if not (_is_out_of_memory(error) and self._lockstep.can_catch_up()):
                    raise
                attempt = _Attempt(failed_step=step)
            if attempt.failed_step is not None:  # only outside `except` has the traceback let go of the activations
                gc.collect()
                if not self.grid.is_sharded:
                    break
                with self._lockstep.catching_up():
                    self._pass(compute, *micro_batches.empty)
        return attempt

    def _pass(self, compute: "Compute", sequences: Sequences, columns: Any) -> Result:
        """The graph ends with this call, or its nodes would cut up the memory that the next pass needs."""
        result = compute(sequences, columns)
        if result.loss is not None and torch.is_grad_enabled():
            # FSDP2 averages gradients over ranks, but each token's share of the loss is already global.
            self.backward(result.loss * (ranks.world_size() // self.grid.tensor_size))
        return Result([output.detach() for output in result.outputs], None, result.metrics)

    def _halve_micro_batches(self, too_large: float) -> None:
        self._ceiling = self.budget = max(min(self.budget, int(too_large) // 2), 1)
        tokens = math.ceil(self.budget / self.grid.sequence_size)
        warn(f"The device ran out of memory, so the pass is repeated. micro_batch_tokens is now {tokens}.")

    def _shrink_logit_chunks(self) -> None:
        """For one sequence, they are all that can shrink."""
        for actor in self._actors:
            actor.chunk_tokens = min(actor.chunk_tokens, SMALL_CHUNK)
        warn(f"The device ran out of memory, so the pass is repeated. logit_chunk_tokens is now {SMALL_CHUNK} at most.")


Compute = Callable[[Sequences, Any], Result]


@dataclass
class _Attempt:
    """This rank's results. They stay on the device until the last micro-batch, so that none waits for the host."""

    failed_step: int | None = None
    outputs: list[Tensor] = field(default_factory=list)
    sums: dict[str, Tensor] = field(default_factory=dict)

    def add(self, outputs: Tensor, metrics: Mapping[str, Tensor]) -> None:
        self.outputs.append(outputs)
        self.sums |= {name: value + self.sums.get(name, 0.0) for name, value in metrics.items()}

    def summary(self) -> tuple[int | None, dict[str, float]]:
        return self.failed_step, {name: float(value) for name, value in self.sums.items()}


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or is_out_of_cpu_memory(error)
