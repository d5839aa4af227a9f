"""A stand-in for the GPU's variable-length flash attention, so that the path to it runs on a CPU.

Each sequence goes through SDPA's CPU kernel. Arguments that the real kernel refuses are refused.
"""

from contextlib import contextmanager
from itertools import pairwise

import torch

aten = torch.ops.aten


@contextmanager
def flash_on_cpu(dtypes=(torch.float32, torch.bfloat16, torch.float16)):
    """A network that is placed in here finds the kernel. Yields each forward call's numbers of queries and keys.

    The real kernel takes no fp32, in which comparisons are sharper.
    """
    calls = []

    def forward(query, key, value, by_query, by_key, most_queries, most_keys, dropout, is_causal, _, **options):
        _check(query, key, value, dtypes)
        calls.append((len(query), len(key)))
        output, lse = torch.empty_like(query), query.new_empty(query.shape[1], len(query), dtype=torch.float32)
        for rows, columns, mask in _sequences(by_query, by_key, most_queries, most_keys, is_causal, options):
            inputs = _heads_first(query[rows], key[columns], value[columns])
            result, sums = aten._scaled_dot_product_flash_attention_for_cpu(
                *inputs, attn_mask=mask, scale=options.get("scale")
            )
            output[rows], lse[:, rows] = result[0].transpose(0, 1), sums[0]
        return output, lse, torch.zeros(2, dtype=torch.uint64), torch.empty(0), torch.empty(0)

    def backward(
        grad, query, key, value, output, lse, by_query, by_key, most_queries, most_keys, _, is_causal, *rng, **options
    ):
        _check(query, key, value, dtypes)
        grads = [torch.empty_like(part) for part in (query, key, value)]
        for rows, columns, mask in _sequences(by_query, by_key, most_queries, most_keys, is_causal, options):
            inputs = _heads_first(grad[rows], query[rows], key[columns], value[columns], output[rows])
            results = aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *inputs, lse[None, :, rows], 0.0, False, attn_mask=mask, scale=options.get("scale")
            )
            for whole, places, result in zip(grads, (rows, columns, columns), results, strict=True):
                whole[places] = result[0].transpose(0, 1)
        return tuple(grads)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls


def _check(query, key, value, dtypes):
    size = query.shape[2]
    if not (query.dtype == key.dtype == value.dtype and query.dtype in dtypes):
        raise RuntimeError(f"flash attention takes no {query.dtype}")
    if size % 8 or size > 256 or not (size == key.shape[2] == value.shape[2]):
        raise RuntimeError(f"flash attention takes no heads of {size}")
    assert query.shape[1] % key.shape[1] == 0 and {part.stride(2) for part in (query, key, value)} == {1}


def _sequences(by_query, by_key, most_queries, most_keys, is_causal, options):
    """Each one's queries, keys and mask. As in the real kernel, the last query stands at the last key."""
    assert by_query.dtype == by_key.dtype == torch.int32
    left, right = options.get("window_size_left", -1), 0 if is_causal else options.get("window_size_right", -1)
    for rows, columns in zip(pairwise(by_query.tolist()), pairwise(by_key.tolist()), strict=True):
        queries, keys = rows[1] - rows[0], columns[1] - columns[0]
        assert 0 < queries <= most_queries and keys <= most_keys
        behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
        hidden = ((behind > left) & (left >= 0)) | ((-behind > right) & (right >= 0))
        yield slice(*rows), slice(*columns), torch.zeros(queries, keys).masked_fill(hidden, -torch.inf)


def _heads_first(*parts):
    return [part.float().transpose(0, 1)[None] for part in parts]
