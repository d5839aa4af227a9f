"""Carries out a plan: brings each rank the tokens of its micro-batches, and takes its results back."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lit_rlhf.batch import Batch
from lit_rlhf.models.layout import Sequences
from lit_rlhf.models.segments import ranges
from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.dims import ParallelDims
from lit_rlhf.parallel.transfer import indices, to_device
from lit_rlhf.training.balance import Plan
from lit_rlhf.training.routes import Routes


class MicroBatches:
    """This rank's, one for each step. Every rank must make them, and call `send_back`.

    `columns` is None, or a dataclass whose tensors have a value for each token of the batch.
    """

    def __init__(
        self, batch: Batch, plan: Plan, columns: Any, dims: ParallelDims, routes: Routes | None = None
    ) -> None:
        self.batch, self.columns, self.device, self._routes = batch, columns, dims.device, routes
        # In order, a group's responses are neighbours, and so share their prompt.
        self._steps = [sorted(step[dims.replica_of(ranks.rank())].rows) for step in plan]
        by_replica = [[row for step in plan for row in step[replica].rows] for replica in range(dims.replicas)]
        wanted = [by_replica[dims.replica_of(rank)] for rank in range(ranks.world_size())]
        self._senders = {row: rank for rank in dims.result_ranks for row in wanted[rank]}
        self._ids = batch.fetch(batch.ids, wanted)
        self._kept = None if batch.kept is None else batch.fetch(batch.kept, wanted)
        if routes is not None:
            routes.begin(wanted)

        given = {} if columns is None else vars(columns)
        self._dtypes = {name: column.dtype for name, column in given.items() if isinstance(column, Tensor)}
        if self._dtypes:
            self._values = batch.fetch_stacked([given[name] for name in self._dtypes], wanted)

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, step: int) -> tuple[Sequences, Any]:
        return self._of(self._steps[step])

    @property
    def empty(self) -> tuple[Sequences, Any]:
        return self._of([])

    def sequences(self, step: int) -> Sequences:
        return self._sequences(self._steps[step])

    def flatten(self, step: int, outputs: Sequence[Tensor]) -> Tensor:
        """Each [rows, T] -> [tokens, outputs]"""
        if not outputs:
            return torch.zeros(0, 0)
        lengths = np.array([self.batch.lengths[row] for row in self._steps[step]], dtype=np.int64)
        places = ranges(np.arange(len(lengths)) * outputs[0].shape[1], lengths)
        return torch.stack(list(outputs), dim=-1).flatten(0, 1).index_select(0, indices(places, self.device))

    def send_back(self, flattened: Sequence[Tensor]) -> Sequence[Tensor]:
        """Those of all steps, as columns of the batch."""
        outputs, rows = torch.cat(list(flattened)).float().cpu(), [row for step in self._steps for row in step]
        columns = torch.zeros(len(self.batch.ids), outputs.shape[1])
        if outputs.shape[1]:
            results = dict(zip(rows, outputs.split([self.batch.lengths[row] for row in rows]), strict=True))
            self.batch.put_back(columns, results, self._senders)
        if self._routes is not None:
            self._routes.end()
        return columns.unbind(1)

    def _sequences(self, rows: list[int]) -> Sequences:
        width = max((self.batch.lengths[row] for row in rows), default=1)
        prompts = tuple(self.batch.prompts[row] for row in rows)
        kept = torch.cat([self._kept[row] for row in rows]) if self._kept and rows else None
        return Sequences(prompts, tuple(self._ids[row] for row in rows), width, kept)

    def _of(self, rows: list[int]) -> tuple[Sequences, Any]:
        sequences = self._sequences(rows)
        if self._routes is not None:
            sequences = self._routes.attach(sequences, rows)
        if not self._dtypes:
            return sequences, self.columns
        values = [self._values[row] for row in rows]
        padded = pad_sequence(values, batch_first=True) if rows else torch.zeros(0, 1, len(self._dtypes))
        on_device = to_device(padded.permute(2, 0, 1).contiguous(), self.device)
        named = zip(self._dtypes.items(), on_device, strict=True)
        return sequences, replace(self.columns, **{name: column.to(dtype) for (name, dtype), column in named})
