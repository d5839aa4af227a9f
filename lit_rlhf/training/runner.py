"""Runs networks over a batch, in micro-batches that fit and keep the ranks equally busy. It knows no algorithm."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lit_rlhf.batch import Batch
from lit_rlhf.errors import UsageError, warn
from lit_rlhf.models.actor import Actor
from lit_rlhf.models.flops import Flops
from lit_rlhf.models.layout import Sequences
from lit_rlhf.models.network import Network
from lit_rlhf.models.sizing import PassSizes, tokens_to_fill_pipeline
from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.dims import ParallelDims
from lit_rlhf.parallel.lockstep import Lockstep
from lit_rlhf.training.balance import Load, Packer, Plan
from lit_rlhf.training.micro_batches import MicroBatches
from lit_rlhf.training.passes import Attempt, Compute, PipelinedAttempt, Result
from lit_rlhf.training.routes import Routes

SMALL_CHUNK = 128  # tokens
Columns = TypeVar("Columns")  # a dataclass whose tensors have a value for each token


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
        self, networks: Sequence[Network], dims: ParallelDims, sizes: PassSizes, backward: Callable[[Tensor], None]
    ) -> None:
        self.dims, self.backward = dims, backward
        self.budget, self._ceiling = sizes.micro_batch_tokens * dims.sequence_size, math.inf
        self._lockstep, self._actors = Lockstep(networks, dims), [each for each in networks if isinstance(each, Actor)]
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
        routes: Routes | None = None,
    ) -> Sequence[Tensor]:
        """What `read` gives for each token of `rows`, by default all. It runs `network`, or one of the same shape.

        The first pass that is given `routes` fills them with its choices of experts, and later ones replay those.
        """
        rows = range(len(batch)) if rows is None else rows
        return self._run(network, batch, rows, None, lambda sequences, _: Result(read(sequences)), routes).outputs

    def forward_backward(
        self,
        network: Network,
        batch: Batch,
        rows: Sequence[int],
        columns: Columns,
        loss: Callable[[Sequences, Columns], Result],
        routes: Routes | None = None,
    ) -> Totals:
        """Leave in `network` the gradient of the loss over `rows`. It gets each micro-batch's columns as [rows, T].

        Where gradients are off, as in validation, this only evaluates the loss.
        """
        return self._run(network, batch, rows, columns, loss, routes)

    def _run(
        self, network: Network, batch: Batch, rows: Sequence[int], columns: Any, compute: Compute, routes: Routes | None
    ) -> Totals:
        may_retry_lone_sequence, dims = True, self.dims
        kind = Attempt if dims.pipeline_size == 1 else PipelinedAttempt
        while True:
            shapes = (batch.prompts, batch.lengths, network.packing, network.flops)
            packer = Packer(*shapes, dims.replicas, self._budget_for(batch, rows), self._ceiling, batch.together)
            plan = self._plan(packer, rows)
            micro_batches = MicroBatches(batch, plan, columns, dims, routes)
            attempt = kind(network, micro_batches, compute, self._backpropagate, self._lockstep, dims)
            attempt.run()
            attempts = ranks.gather(attempt.summary)
            failed = [plan[at][dims.replica_of(rank)] for rank, (at, _) in enumerate(attempts) if at is not None]
            if not failed:
                metrics: Counter[str] = Counter()
                for rank in dims.result_ranks:
                    metrics.update(attempts[rank][1])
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

    def _budget_for(self, batch: Batch, rows: Sequence[int]) -> int:
        if self.dims.pipeline_size == 1:
            return self.budget
        tokens = sum(batch.lengths[row] for row in rows) + sum(map(len, {batch.prompts[row] for row in rows}))
        return min(self.budget, tokens_to_fill_pipeline(tokens / self.dims.replicas, self.dims))

    def _backpropagate(self, loss: Tensor) -> None:
        # FSDP2 averages gradients over ranks, but each token's share of the loss is already global.
        self.backward(loss * (self.dims.replicas * self.dims.sequence_size))

    def _halve_micro_batches(self, too_large: float) -> None:
        self._ceiling = self.budget = max(min(self.budget, int(too_large) // 2), 1)
        tokens = math.ceil(self.budget / self.dims.sequence_size)
        warn(f"The device ran out of memory, so the pass is repeated. micro_batch_tokens is now {tokens}.")

    def _shrink_logit_chunks(self) -> None:
        """For one sequence, they are all that can shrink."""
        for actor in self._actors:
            actor.chunk_tokens = min(actor.chunk_tokens, SMALL_CHUNK)
        warn(f"The device ran out of memory, so the pass is repeated. logit_chunk_tokens is now {SMALL_CHUNK} at most.")
