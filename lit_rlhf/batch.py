"""The flat batch. B counts the responses of all ranks, and N the tokens of those that this rank holds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lit_rlhf.parallel import ranks

TokenIds = tuple[int, ...]


@dataclass(frozen=True)
class Batch:
    """Each response's tokens lie on one rank, end to end with its others, and on the host.

    So does all that is computed for each token: a *column* is any tensor [N] in the order of `ids`.
    """

    prompts: Sequence[TokenIds]  # [B]
    lengths: Sequence[int]  # [B]
    holders: Sequence[int]  # [B] the rank that has the response's tokens
    ids: Tensor  # [N]
    loss_mask: Tensor  # [N] True on the tokens that the policy wrote, and not on a tool's
    together: int = 1  # neighbouring responses that a loss must see in one micro-batch, as a pair's two
    kept: Tensor | None = None  # [N, width] under top-k or top-p, the tokens that the sampler drew each from

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def own_rows(self) -> list[int]:
        rank = ranks.rank()
        return [row for row, holder in enumerate(self.holders) if holder == rank]

    def by_row(self, column: Tensor) -> dict[int, Tensor]:
        """Views of each response's part."""
        return dict(zip(self.own_rows, column.split(self._own_lengths.tolist()), strict=True))

    def spread(self, by_response: Tensor) -> Tensor:
        """Give every token its response's value. [B] -> [N]"""
        return by_response[self.own_rows].repeat_interleave(self._own_lengths)

    def sums(self, column: Tensor) -> Tensor:
        """Each response's total, on every rank. [N] -> [B]"""
        totals = column.new_zeros(len(self)).index_add_(0, self.spread(torch.arange(len(self))), column)
        return ranks.sum_over_ranks(totals)

    def blocks(self) -> Iterator["Block"]:
        """This rank's responses in sets of like lengths, so that padding one at most doubles it."""
        rows, lengths = torch.tensor(self.own_rows, dtype=torch.long), self._own_lengths
        starts, octaves = lengths.cumsum(0) - lengths, lengths.clamp(min=1).log2().ceil()
        for octave in octaves.unique():
            chosen = octaves == octave
            offsets = torch.arange(int(lengths[chosen].max()))
            is_token = offsets < lengths[chosen, None]
            yield Block(rows[chosen], is_token, (starts[chosen, None] + offsets)[is_token])

    def fetch(self, column: Tensor, wanted: Sequence[Sequence[int]]) -> dict[int, Tensor]:
        """Send each rank the rows that it is listed with, and return this one's."""
        return self._send(self.by_row(column), self.holders, wanted, like=column)

    def fetch_stacked(self, columns: Sequence[Tensor], wanted: Sequence[Sequence[int]]) -> dict[int, Tensor]:
        """Likewise for several columns at once, each row as [length, columns] in fp32."""
        parts, rows = list(map(self.by_row, columns)), {row for rows in wanted for row in rows} & set(self.own_rows)
        held = {row: torch.stack([part[row].float() for part in parts], dim=1) for row in rows}
        return self._send(held, self.holders, wanted, like=torch.zeros(0, len(columns)))

    def put_back(self, column: Tensor, results: Mapping[int, Tensor], senders: Mapping[int, int]) -> None:
        """Write into a column the rows that `senders` have computed. This rank's `results` are among them."""
        wanted: list[list[int]] = [[] for _ in range(ranks.world_size())]
        for row in senders:
            wanted[self.holders[row]].append(row)
        places = self.by_row(column)
        for row, values in self._send(results, senders, wanted, like=column).items():
            places[row].copy_(values)

    def whole(self, column: Tensor) -> Tensor:
        """All ranks' tokens, padded, on every rank. At real sizes this is large. [N] -> [B, T]"""
        rows = range(len(self))
        fetched = self.fetch(column, [rows] * ranks.world_size())
        return pad_sequence([fetched[row] for row in rows], batch_first=True)

    def own_part(self, whole: Tensor) -> Tensor:
        """[B, T] -> [N]"""
        return whole[self.own_rows][torch.arange(whole.shape[1]) < self._own_lengths[:, None]]

    @cached_property
    def _own_lengths(self) -> Tensor:
        return torch.tensor([self.lengths[row] for row in self.own_rows], dtype=torch.long)

    def _send(
        self,
        held: Mapping[int, Tensor],
        senders: Mapping[int, int] | Sequence[int],
        wanted: Sequence[Sequence[int]],
        like: Tensor,
    ) -> dict[int, Tensor]:
        rank = ranks.rank()
        outgoing = [torch.cat([like[:0], *(held[row] for row in rows if senders[row] == rank)]) for rows in wanted]
        incoming, sizes = sorted(wanted[rank], key=lambda row: senders[row]), [0] * len(wanted)
        for row in incoming:
            sizes[senders[row]] += self.lengths[row]
        received = ranks.all_to_all(outgoing, sizes).split([self.lengths[row] for row in incoming])
        return dict(zip(incoming, received, strict=True))


@dataclass(frozen=True)
class Block:
    """Some of a rank's responses, for maths that wants them as [rows, T]."""

    rows: Tensor
    is_token: Tensor  # [rows, T]
    places: Tensor  # of its tokens in a column

    def pad(self, column: Tensor) -> Tensor:
        return column.new_zeros(self.is_token.shape).masked_scatter_(self.is_token, column[self.places])

    def write(self, column: Tensor, padded: Tensor) -> None:
        column[self.places] = padded[self.is_token].to(column.dtype)
