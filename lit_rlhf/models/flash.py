"""Attention over a whole packed row in one call of torch's variable-length flash attention.

The kernel wants each response's keys behind those of its prompt, so they are gathered. Its causal mask and its window
count from the end of the keys, where the queries are.
"""

import inspect
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from lit_rlhf.errors import first_line
from lit_rlhf.models.blockwise import blockwise_attention
from lit_rlhf.models.segments import Head, Scoring, Segments, ranges
from lit_rlhf.parallel.transfer import indices

# Many responses to a long prompt gather many times the row. Past this many keys, or twice the row, a call is split.
_KEYS_IN_A_CALL = 2**16
# torch 2.11 takes grouped heads without being asked.
_GROUPED: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


class _Call(NamedTuple):
    queries: int  # how many, of the row's next
    keys: Tensor  # their places in the row
    bounds: tuple[Tensor, Tensor, int, int]  # each segment's offset among the queries and the keys; the most of each


def flash_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scoring: Scoring) -> Tensor:
    """[1, heads, L, size] -> [1, L, heads, size]"""
    if (name := ("calls", scoring.window)) not in segments.cache:
        segments.cache[name] = _plan(segments, scoring.window, query.device)
    calls = segments.cache[name]
    query, key, value = (part.squeeze(0).transpose(0, 1).contiguous() for part in (query, key, value))
    window = (-1 if scoring.window is None else scoring.window - 1, 0)
    outputs = [
        _GatheredAttention.apply(queries, key, value, scoring.sinks, call, scoring.scale, window)
        for queries, call in zip(query.split([call.queries for call in calls]), calls, strict=True)
    ]
    return (torch.cat(outputs) if len(outputs) > 1 else outputs[0])[None]


def _plan(segments: Segments, window: int | None, device: torch.device) -> list[_Call]:
    lengths = np.array(segments.lengths)
    ends = lengths.cumsum()
    prompts = np.array([-1 if prompt is None else prompt for prompt in segments.prompts])
    shared = np.where(prompts < 0, 0, lengths[prompts]).clip(max=(window or ends[-1]) - 1)  # keys from the prompt
    keys = shared + lengths
    starts, sizes = np.stack([ends[prompts] - shared, ends - lengths], axis=1), np.stack([shared, lengths], axis=1)

    calls, call_of = [], (keys.cumsum() - keys) // max(_KEYS_IN_A_CALL, 2 * ends[-1])
    for call in np.unique(call_of):
        own = call_of == call
        by_query, by_key = (indices(np.append(0, each[own].cumsum()), device).int() for each in (lengths, keys))
        # Told of one query at most, the kernel would take its path for decoding.
        bounds = by_query, by_key, max(int(lengths[own].max()), 2), int(keys[own].max())
        places = ranges(starts[own].ravel(), sizes[own].ravel())
        calls.append(_Call(int(lengths[own].sum()), indices(places, device), bounds))
    return calls


class _GatheredAttention(torch.autograd.Function):
    """Keeps the row's keys and values, not the gathered ones, which hold a prompt once for each response.

    A sink only adds to the softmax's denominator. Given the output and the log-sum-exp with it, the kernel's own
    backward pass is right.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        call: _Call,
        scale: float,
        window: tuple[int, int],
    ) -> Tensor:
        keys, values = key.index_select(0, call.keys), value.index_select(0, call.keys)
        options = {"return_aux": AuxRequest(lse=True), "scale": scale, "window_size": window, **_GROUPED}
        output, lse = varlen_attn(query, keys, values, *call.bounds, **options)
        if sinks is not None:
            output = output.mul_((lse - sinks[:, None]).sigmoid().T[..., None])
            lse = torch.logaddexp(lse, sinks[:, None].to(lse.dtype))
        ctx.save_for_backward(query, key, value, sinks, output, lse)
        ctx.call, ctx.scale, ctx.window = call, scale, window
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, sinks, output, lse), call = ctx.saved_tensors, ctx.call
        gathered = key.index_select(0, call.keys), value.index_select(0, call.keys)
        is_causal, no_dropout = ctx.window == (-1, 0), query.new_zeros(2, dtype=torch.uint64)
        query_grad, *gathered_grads = torch.ops.torch_attn._varlen_attn_backward(
            grad.contiguous(), query, *gathered, output, lse, *call.bounds, is_causal, no_dropout, ctx.scale, ctx.window
        )
        # In fp32, since a prompt's gradient is the sum over its responses.
        key_grad, value_grad = (lse.new_zeros(key.shape).index_add_(0, call.keys, g.float()) for g in gathered_grads)
        sinks_grad = None
        if ctx.needs_input_grad[3]:
            sinks_grad = -((sinks[:, None] - lse).exp() * (grad.float() * output).sum(-1).T).sum(1)
        return query_grad, key_grad, value_grad, sinks_grad, None, None, None


def flash_obstacle(head: Head, device: torch.device) -> str | None:
    """Why the kernel does not serve such heads here. It is tried, forward and backward, against fp32 on the CPU."""
    dtype, size = head
    trees, generator = [[70, 3, 1, 40], [9]], torch.Generator().manual_seed(0)
    with torch.inference_mode(False), torch.enable_grad():
        shapes = [(1, heads, sum(map(sum, trees)), size) for heads in (4, 2, 2, 4)]
        *inputs, grad = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)

        def results(attention: Any, window: int | None, sink: float | None, *place: Any) -> list[Tensor]:
            parts = [part.to(*place).clone().requires_grad_() for part in inputs]
            scoring = Scoring(1.5 / size**0.5, window, sinks=None if sink is None else parts[0].new_full((4,), sink))
            output = attention(*parts, Segments(trees), scoring)
            grads = torch.autograd.grad(output, parts, grad.to(*place).transpose(1, 2))
            return [each.detach().to("cpu", torch.float32) for each in (output, *grads)]

        for options in ((None, None), (8, 1.0)):
            try:
                actual = results(flash_attention, *options, device, dtype)
            except Exception as error:  # each build and device refuses in its own way
                return first_line(error)
            expected = results(blockwise_attention, *options, "cpu", torch.float32)
            if not all((a - b).norm() <= 0.03 * b.norm() for a, b in zip(actual, expected, strict=True)):
                return "it differs from plain attention"
    return None
