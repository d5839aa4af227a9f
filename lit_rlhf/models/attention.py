"""Variable-length attention for packed rows, on torch's SDPA and so on every device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

_NAME = "sdpa_by_segments"


class Segments:
    """A packed row as runs of tokens. The cost of attention then follows the sequences' lengths, not the row's."""

    def __init__(self, trees: Sequence[Sequence[int]]) -> None:
        """Each tree is the length of a prompt, and then those of the responses that see it."""
        # A prompt with one response is a plain sequence.
        self.trees = [[sum(tree)] if len(tree) <= 2 else [length for length in tree if length] for tree in trees]
        self._masks: dict[tuple[int, int], Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """[1, heads, L, size] -> [1, L, heads, size]"""
        query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotary embeddings leave fp32
        if query.is_cuda and query.dtype == torch.float32:  # no fused kernel for fp32 takes grouped heads
            key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for part in (key, value))
        options: dict[str, Any] = {"scale": scale, "enable_gqa": query.shape[1] > key.shape[1]}

        # One split, not many slices, each of which would make a gradient the size of the row.
        lengths = [length for tree in self.trees for length in tree]
        runs, outputs = zip(*(part.split(lengths, dim=2) for part in (query, key, value)), strict=True), []
        for tree in self.trees:
            queries, *prompt = next(runs)
            outputs.append(scaled_dot_product_attention(queries, prompt[0], prompt[1], is_causal=True, **options))
            for _ in tree[1:]:
                queries, *own = next(runs)
                keys, values = (torch.cat(pair, dim=2) for pair in zip(prompt, own, strict=True))
                outputs.append(
                    scaled_dot_product_attention(queries, keys, values, self._mask(queries, keys), **options)
                )
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)

    def _mask(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Causal, for queries that are the last of the keys."""
        rows, columns = shape = queries.shape[2], keys.shape[2]
        if queries.is_cuda:
            return causal_lower_right(*shape)  # only a note to the kernel
        if shape not in self._masks:  # one for all layers
            self._masks[shape] = queries.new_full(shape, -torch.inf).triu(columns - rows + 1)
        return self._masks[shape]


def use_own_attention(model: PreTrainedModel) -> bool:
    """Let a model that attends by SDPA take `segments`. Returns whether it does."""
    if model.is_backend_compatible() and model.config._attn_implementation == "sdpa":
        AttentionInterface.register(_NAME, _attend)
        AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["sdpa"])
        model.set_attn_implementation(_NAME)
    return model.config._attn_implementation == _NAME


@torch.compiler.disable  # or each new set of lengths would compile again
def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    scale = options.get("scaling")
    if segments := options.pop("segments", None):
        return segments.attend(query, key, value, scale), None
    rows, heads, length, size = query.shape
    is_plain = options.get("position_bias") is None and (attention_mask is None or attention_mask.shape[1] == 1)
    if length == 1 and is_plain:
        # In decoding, heads that share their keys pose as several queries, so that the cache is not copied for each.
        queries = query.reshape(rows, key.shape[1], -1, size)
        output = scaled_dot_product_attention(queries, key, value, attention_mask, scale=scale)
        return output.reshape(rows, 1, heads, -1), None
    return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
