"""A batch's choices of experts, from the sampler or the pass that makes them to the passes that replay them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import torch
import torch.distributed as dist
from torch import Tensor

from lit_rlhf.batch import Batch
from lit_rlhf.errors import EngineError
from lit_rlhf.models.layout import Sequences
from lit_rlhf.models.routing import Routers, Routing
from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.dims import ParallelDims


class Routes:
    """Unless they are the sampler's, the first pass that gets them must run all rows, and fills them.

    They lie on the host of the rank that holds the response, in *pieces*: the responses, and then each distinct
    prompt once. So a prompt has the same experts in whichever micro-batch it is computed.
    """

    def __init__(
        self, routers: Routers, batch: Batch, dims: ParallelDims, sampled: Sequence[Tensor] | None = None
    ) -> None:
        """`sampled` has, for each of this rank's responses, the choices from its prompt's first token on."""
        self.routers, self.batch, self.dims = routers, batch, dims
        numbers: dict[object, int] = {}
        self._prompt_of = [len(batch) + numbers.setdefault(prompt, len(numbers)) for prompt in batch.prompts]
        first_rows = sorted({piece: row for row, piece in reversed(list(enumerate(self._prompt_of)))}.values())
        lengths = [*batch.lengths, *(len(batch.prompts[row]) for row in first_rows)]
        holders = [*batch.holders, *(batch.holders[row] for row in first_rows)]
        self._pieces = Batch([], lengths, holders, batch.ids[:0], batch.loss_mask[:0])
        self._column = routers.blank(sum(lengths[piece] for piece in self._pieces.own_rows))
        self._is_filled = sampled is not None
        self._fetched: dict[int, Tensor] = {}
        self._noted: dict[int, tuple[list[int], Routing]] = {}  # by a micro-batch's first row
        if sampled is not None:
            ranks.gather(lambda: self._take(dict(zip(batch.own_rows, sampled, strict=True))))

    def begin(self, wanted: Sequence[Sequence[int]]) -> None:
        """Of a pass in which each rank runs these rows. Every rank must call it."""
        self._wanted = [sorted({*rows, *(self._prompt_of[row] for row in rows)}) for rows in wanted]
        self._fetched = self._pieces.fetch(self._column, self._wanted) if self._is_filled else {}
        self._noted = {}

    def attach(self, sequences: Sequences, rows: Sequence[int]) -> Sequences:
        """To a micro-batch of these rows."""
        pieces = [piece for prompt, group in groupby(rows, self._prompt_of.__getitem__) for piece in (prompt, *group)]
        routing = Routing(self.routers)
        if self._is_filled:
            routing.table = torch.cat([self._column[:0], *(self._fetched[piece] for piece in pieces)])
        elif rows:
            self._noted[rows[0]] = pieces, routing
        return replace(sequences, routing=routing)

    def end(self) -> None:
        """Of a pass that has succeeded. Every rank must call it."""
        if not self._is_filled:
            noted: dict[int, Tensor] = {}
            for pieces, routing in self._noted.values():
                assert routing.table is not None
                parts = self._joined(routing.table).cpu().split([self._pieces.lengths[piece] for piece in pieces])
                noted |= zip(pieces, parts, strict=True)
            senders = {piece: rank for rank in self.dims.result_ranks for piece in self._wanted[rank]}
            self._pieces.put_back(self._column, noted, senders)
        self._is_filled, self._fetched, self._noted = True, {}, {}

    def _joined(self, table: Tensor) -> Tensor:
        """A stage has noted only its layers, and a rank of sequence parallel only its tokens."""
        if self.dims.sequence_size > 1:
            dist.all_reduce(table, dist.ReduceOp.MAX, self.dims.sequence_mesh.get_group())
        return self.dims.sum_over_stages(table) if self.dims.pipeline_size > 1 else table

    def _take(self, sampled: Mapping[int, Tensor]) -> None:
        """The sampler has not read the last token, nor a tool's output after it. No loss depends on those."""
        places, routers = self._pieces.by_row(self._column), self.routers
        masks = self.batch.by_row(self.batch.loss_mask)
        for row, choices in sorted(sampled.items(), reverse=True):  # so that a prompt keeps its first response's
            prompt, (tokens, layers, width) = len(self.batch.prompts[row]), choices.shape
            written = masks[row].nonzero()
            needed = prompt + (int(written[-1]) if len(written) else 0)
            if tokens < needed or layers <= routers.layers[-1] or width != routers.for_a_token:
                raise EngineError(
                    f"The engine gave experts for {tokens} tokens, {layers} layers and {width} choices, where "
                    f"{needed}, {routers.layers[-1] + 1} and {routers.for_a_token} are needed. "
                    "Set model.routing_replay to trainer."
                )
            choices = choices[: prompt + self.batch.lengths[row], routers.layers]
            places[row][: len(choices) - prompt] = choices[prompt:]
            if self._prompt_of[row] in places:
                places[self._prompt_of[row]].copy_(choices[:prompt])
