"""Puts our attention for packed rows into a transformers model."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from lit_rlhf.models.blockwise import blockwise_attention
from lit_rlhf.models.flash import flash_attention
from lit_rlhf.models.segments import Scoring, Segments
from lit_rlhf.models.sequence_parallel import attend_over_ranks

_SUFFIX = "_by_segments"


def use_own_attention(model: PreTrainedModel, kinds: tuple[str, ...] = ("sdpa",)) -> bool:
    """Let a model with one of these kinds of attention take `segments`. Returns whether it does."""
    kind = model.config._attn_implementation
    if model.is_backend_compatible() and kind in kinds:
        AttentionInterface.register(kind + _SUFFIX, partial(_attend, _sdpa if kind == "sdpa" else _eager))
        AttentionMaskInterface.register(kind + _SUFFIX, AttentionMaskInterface()[kind])
        model.set_attn_implementation(kind + _SUFFIX)
    return model.config._attn_implementation.endswith(_SUFFIX)


@torch.compiler.disable  # or each new set of lengths would compile again
def _attend(
    plain: Callable[..., Any],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    segments: Segments | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    if segments is None:
        return plain(module, query, key, value, attention_mask, **options)
    query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotary embeddings leave fp32
    scale = options.get("scaling") or query.shape[3] ** -0.5
    scoring = Scoring(scale, options.get("sliding_window"), options.get("softcap"), options.get("s_aux"))
    size = query.shape[3]
    takes_flash = (value.dtype, size) in segments.flash_heads and value.shape[3] == size and scoring.cap is None
    attention = flash_attention if takes_flash else blockwise_attention
    if segments.group is None:
        return attention(query, key, value, segments, scoring), None
    return attend_over_ranks(attention, query, key, value, segments, scoring), None


def _sdpa(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    rows, heads, length, size = query.shape
    is_plain = options.get("position_bias") is None and (attention_mask is None or attention_mask.shape[1] == 1)
    if length == 1 and is_plain:
        # In decoding, heads that share their keys pose as several queries, so that the cache is not copied for each.
        queries = query.reshape(rows, key.shape[1], -1, size)
        output = scaled_dot_product_attention(queries, key, value, attention_mask, scale=options.get("scaling"))
        return output.reshape(rows, 1, heads, -1), None
    return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)


def _eager(module: nn.Module, *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
    """Each architecture has its own, in the file of its layers."""
    return inspect.unwrap(type(module).forward).__globals__["eager_attention_forward"](module, *args, **options)
