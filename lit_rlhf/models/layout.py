"""Lays prompts and responses out as a model's input. N counts response tokens; L is a row's length.

Python handles whole responses only. Places are worked out from their lengths on the host, so the device is never asked.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lit_rlhf.models.segments import Segments, ranges
from lit_rlhf.parallel.transfer import indices
from lit_rlhf.rollout import TokenIds


@dataclass(frozen=True)
class Sequences:
    """A micro-batch of token ids. It may be empty: a rank with no work still runs each pass."""

    prompts: tuple[TokenIds, ...]  # one for each response; equal neighbours are computed once
    responses: tuple[TokenIds | Tensor, ...]  # a tensor is of int64, on the host
    width: int  # T, to which results are padded
    kept: Tensor | None = None  # [N, width] on the host: the tokens that the sampler drew each from
    routing: Any = None  # under routing replay, a `Routing`

    @cached_property
    def lengths(self) -> np.ndarray:
        """[B] of the responses"""
        return np.array([len(response) for response in self.responses], dtype=np.int64)

    @property
    def longest(self) -> int:
        return max((len(p) + len(r) for p, r in zip(self.prompts, self.responses, strict=True)), default=0)

    @property
    def packed_tokens(self) -> int:
        return sum(len(prompt) for prompt, _ in groupby(self.prompts)) + int(self.lengths.sum())

    def targets(self, device: torch.device) -> Tensor:
        """[N]"""
        return indices(_joined(self.responses), device)

    def kept_in(self, layout: "Layout") -> Tensor | None:
        return self.kept if self.kept is None or layout.own is None else self.kept[layout.own.cpu()]

    def pad(self, flat: Tensor) -> Tensor:
        """[N] -> [B, T]"""
        places = ranges(np.arange(len(self.responses)) * self.width, self.lengths)
        # By index: the gradient of a masked scatter makes the host wait.
        spread = flat.new_zeros(len(self.responses) * self.width).index_copy(0, indices(places, flat.device), flat)
        return spread.view(len(self.responses), self.width).clone()  # FSDP2 warns of an output that is a view


class Span(NamedTuple):
    """Where a prompt and the responses that see it lie, in flattened positions."""

    prompt: TokenIds
    start: int
    stop: int


@dataclass(frozen=True)
class Layout:
    inputs: dict[str, Any]  # the model's keyword arguments
    read_at: Tensor  # [N] the flattened position whose output predicts each response token
    own: Tensor | None = None  # which of the N tokens `read_at` covers, where ranks share them out
    spans: tuple[Span, ...] = ()

    def select(self, by_token: Tensor) -> Tensor:
        return by_token if self.own is None else by_token[self.own]

    def read(self, outputs: Tensor) -> Tensor:
        """[rows, L, size] -> [N, size]"""
        return outputs.flatten(0, 1).index_select(0, self.read_at)


def packed(
    sequences: Sequences,
    device: torch.device,
    dtype: torch.dtype,
    segments: Callable[[list[list[int]]], Segments] | None = Segments,
    part: int = 0,
    parts: int = 1,
) -> Layout:
    """One row with no padding: each prompt once, followed by all of its responses.

    A token attends to its own prompt and to what precedes it in its own response: by `segments`, or else by a mask.
    With several `parts`, this is one equal run of the row, and its segments are those of the whole.
    """
    pieces: list[TokenIds | Tensor] = []
    trees: list[list[int]] = []
    spans, used = [], 0
    pairs = zip(sequences.prompts, sequences.responses, strict=True)
    for prompt, group in groupby(pairs, key=lambda pair: pair[0]):
        tree = [prompt, *(response[:-1] for _, response in group)]  # the last token predicts nothing
        pieces += tree
        trees.append([len(piece) for piece in tree])
        spans.append(Span(prompt, used, used := used + sum(trees[-1])))
    length = -(-max(used, 1) // parts)
    pieces.append((0,) * (length * parts - used))  # evens the parts out, and gives an empty row a token
    trees.append([len(pieces[-1])])

    sizes = np.array([size for tree in trees for size in tree])
    starts = sizes.cumsum() - sizes
    counts = np.array([len(tree) for tree in trees])
    roots = np.repeat(counts.cumsum() - counts, counts)  # each piece's prompt
    is_response = roots != np.arange(len(pieces))
    positions = ranges(sizes[roots] * is_response, sizes)
    # A response's first token is read at the end of its prompt, and each later one at the token before it.
    lengths = sequences.lengths
    read_at = ranges(starts[is_response] - 1, lengths)
    read_at[(lengths.cumsum() - lengths)[lengths > 0]] = (starts + sizes - 1)[roots][is_response][lengths > 0]

    run = slice(part * length, (part + 1) * length)
    inputs: dict[str, Any] = {
        "input_ids": indices(_joined(pieces)[None, run], device),
        "position_ids": indices(positions[None, run], device),
    }
    if segments is None:
        piece, root = (indices(np.repeat(each, sizes), device) for each in (np.arange(len(pieces)), roots))
        related = (piece[:, None] == piece) | (root[:, None] == piece)
        # Additive, because eager attention adds its mask, whatever the type.
        bias = torch.full(related.shape, torch.finfo(dtype).min, dtype=dtype, device=device)
        inputs["attention_mask"] = bias.masked_fill_(related.tril(), 0)[None, None]
    else:  # any mask of four dimensions keeps transformers from building one
        inputs["attention_mask"] = torch.zeros(1, 1, 1, 1, dtype=dtype, device=device)
        inputs["segments"] = segments(trees)
    own = np.flatnonzero(read_at // length == part) if parts > 1 else None
    return _layout(inputs, read_at - run.start, own, spans)


def padded(sequences: Sequences, device: torch.device, part: int = 0, parts: int = 1) -> Layout:
    """A row for each response, padded on the right, where no causal model can see it.

    With several `parts`, each computes all rows and reads some of the tokens.
    """
    rows = [_joined((p, r[:-1])) for p, r in zip(sequences.prompts, sequences.responses, strict=True)]
    ids = indices(pad_sequence(rows or [_joined([(0,)])], batch_first=True), device)
    firsts = [row * ids.shape[1] + len(prompt) - 1 for row, prompt in enumerate(sequences.prompts)]
    read_at = ranges(np.array(firsts, dtype=np.int64), sequences.lengths)
    own = np.arange(part, len(read_at), parts) if parts > 1 else None
    spans = [Span(prompt, row * ids.shape[1], (row + 1) * ids.shape[1]) for row, prompt in enumerate(sequences.prompts)]
    # Told of the padding, transformers would build a mask of L × L where the kernel's own causal one does.
    return _layout({"input_ids": ids, "attention_mask": torch.ones_like(ids)}, read_at, own, spans)


def _joined(pieces: Iterable[TokenIds | Tensor]) -> Tensor:
    """On the host."""
    return torch.cat([torch.as_tensor(piece, dtype=torch.long, device="cpu") for piece in ((), *pieces)])


def _layout(inputs: dict[str, Any], read_at: np.ndarray, own: np.ndarray | None, spans: list[Span]) -> Layout:
    device = inputs["input_ids"].device
    if own is None:
        return Layout(inputs, indices(read_at, device), spans=tuple(spans))
    return Layout(inputs, indices(read_at[own], device), indices(own, device), tuple(spans))
