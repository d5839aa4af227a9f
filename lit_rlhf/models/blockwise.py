"""Attention over a packed row where flash attention does not serve: a segment, or a block of one, at a time."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from lit_rlhf.models.recompute import joined
from lit_rlhf.models.segments import Scoring, Segments

_SHORT = 1024  # keys. A segment with no more keeps them and its mask for the backward pass
_BLOCK = 512  # queries at a time in a longer one
_UNFUSED_BLOCK = 128  # likewise, where every head's scores are in memory


def blockwise_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scoring: Scoring) -> Tensor:
    """[1, heads, L, size] -> [1, L, heads, size]"""
    # One split, not many slices, each of which would make a gradient the size of the row.
    queries, keys, values = (part.split(segments.lengths, dim=2) for part in (query, key, value))
    outputs: list[Tensor] = []
    for own, prompt in enumerate(segments.prompts):
        seen = [own] if prompt is None else [prompt, own]
        outputs += _segment(queries[own], [keys[at] for at in seen], [values[at] for at in seen], segments, scoring)
    return joined([output.transpose(1, 2) for output in outputs], dim=1)


def _segment(
    query: Tensor, keys: list[Tensor], values: list[Tensor], segments: Segments, scoring: Scoring
) -> Iterator[Tensor]:
    rows, columns = query.shape[2], sum(key.shape[2] for key in keys)
    window = min(scoring.window or columns, columns)
    if _is_fused(scoring) and rows == columns == window:
        yield _attend(query, keys[0], values[0], None, scoring)
    elif columns <= _SHORT:
        if (name := ("mask", rows, columns, window)) not in segments.cache:
            segments.cache[name] = _mask(query, columns, window)
        yield _attend(query, joined(keys, dim=2), joined(values, dim=2), segments.cache[name], scoring)
    else:
        outputs, stop = [], columns
        # The last block first: each mask then fits into the memory that the one before has freed.
        for block in reversed(query.split(_BLOCK if _is_fused(scoring) else _UNFUSED_BLOCK, dim=2)):
            seen = slice(max(stop - block.shape[2] + 1 - window, 0), stop)
            # Done again in the backward pass: the blocks' masks would add up to the square of the segment.
            attend = partial(_block, seen, window, scoring)
            outputs.append(checkpoint(attend, block, *keys, *values, use_reentrant=False, preserve_rng_state=False))
            stop -= block.shape[2]
        yield from reversed(outputs)


def _block(seen: slice, window: int, scoring: Scoring, query: Tensor, *keys_and_values: Tensor) -> Tensor:
    half = len(keys_and_values) // 2
    key, value = (torch.cat(parts, dim=2)[:, :, seen] for parts in (keys_and_values[:half], keys_and_values[half:]))
    return _attend(query, key, value, _mask(query, key.shape[2], window), scoring)


def _mask(query: Tensor, columns: int, window: int) -> Tensor:
    """Additive and causal, for queries that are the last of the keys."""
    rows = query.shape[2]
    mask = query.new_full((rows, columns), -torch.inf).triu_(columns - rows + 1)
    return mask if window >= columns else mask.add_(torch.full_like(mask, -torch.inf).tril_(columns - rows - window))


def _is_fused(scoring: Scoring) -> bool:
    return scoring.cap is None and scoring.sinks is None


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scoring: Scoring) -> Tensor:
    group = query.shape[1] // key.shape[1]
    # On a GPU, the kernel that takes fp32 and masks takes no grouped heads.
    if group > 1 and not (query.device.type == "cpu" and _is_fused(scoring)):
        key, value, group = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1), 1
    if _is_fused(scoring):
        return scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=scoring.scale, enable_gqa=group > 1
        )
    scores = (query @ key.mT).to(torch.promote_types(query.dtype, torch.float32)) * scoring.scale
    scores = scores if scoring.cap is None else (scores / scoring.cap).tanh() * scoring.cap
    scores = scores if mask is None else scores + mask
    output = scores.softmax(-1).to(value.dtype) @ value
    if scoring.sinks is None:
        return output
    return (output * (scores.logsumexp(-1, keepdim=True) - scoring.sinks[:, None, None]).sigmoid()).to(value.dtype)
