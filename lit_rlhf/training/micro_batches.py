"""Carries out a plan: brings each rank the tokens of its micro-batches, and takes its results back."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lit_rlhf.batch import Batch
from lit_rlhf.models.layout import Sequences
from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.grid import Grid
from lit_rlhf.parallel.transfer import to_device
from lit_rlhf.training.balance import Plan


class MicroBatches:
    """This rank's, one for each step. Every rank must make them, and call `send_back`.

    `columns` is None, or a dataclass whose tensors have a value for each token of the batch.
    """

    def __init__(self, batch: Batch, plan: Plan, columns: Any, grid: Grid) -> None:
        self.batch, self.columns, self.device = batch, columns, grid.device
        world, team = ranks.world_size(), grid.team_size
        # In order, a group's responses are neighbours, and so share their prompt.
        self._steps = [sorted(step[ranks.rank() // team].rows) for step in plan]
        wanted = [[row for step in plan for row in step[rank // team].rows] for rank in range(world)]
        self._senders = {row: rank for rank in range(0, world, team) for row in wanted[rank]}
        self._ids = batch.fetch(batch.ids, wanted)
        self._kept = None if batch.kept is None else batch.fetch(batch.kept, wanted)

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

    def flatten(self, step: int, outputs: Sequence[Tensor]) -> Tensor:
        """Each [rows, T] -> [tokens, outputs]"""
        if not outputs:
            return torch.zeros(0, 0)
        lengths = torch.tensor([self.batch.lengths[row] for row in self._steps[step]], dtype=torch.long)
        places = (torch.arange(outputs[0].shape[1]) < lengths[:, None]).flatten().nonzero()[:, 0]
        return torch.stack(list(outputs), dim=-1).flatten(0, 1).index_select(0, to_device(places, self.device))

    def send_back(self, flattened: Sequence[Tensor]) -> Sequence[Tensor]:
        """Those of all steps, as columns of the batch."""
        outputs, rows = torch.cat(list(flattened)).float().cpu(), [row for step in self._steps for row in step]
        columns = torch.zeros(len(self.batch.ids), outputs.shape[1])
        if outputs.shape[1]:
            results = dict(zip(rows, outputs.split([self.batch.lengths[row] for row in rows]), strict=True))
            self.batch.put_back(columns, results, self._senders)
        return columns.unbind(1)

    def _of(self, rows: list[int]) -> tuple[Sequences, Any]:
        width = max((self.batch.lengths[row] for row in rows), default=1)
        prompts = tuple(self.batch.prompts[row] for row in rows)
        kept = torch.cat([self._kept[row] for row in rows]) if self._kept and rows else None
        sequences = Sequences(prompts, tuple(self._ids[row] for row in rows), width, kept)
        if not self._dtypes:
            return sequences, self.columns
        values = [self._values[row] for row in rows]
        padded = pad_sequence(values, batch_first=True) if rows else torch.zeros(0, width, len(self._dtypes))
        on_device = to_device(padded.permute(2, 0, 1).contiguous(), self.device)
        named = zip(self._dtypes.items(), on_device, strict=True)
        return sequences, replace(self.columns, **{name: column.to(dtype) for (name, dtype), column in named})
