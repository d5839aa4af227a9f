"""From hidden states to log-probs, with no more than one chunk of logits alive at a time."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from lit_rlhf.models.onednn import product
from lit_rlhf.truncation import Truncation

_FORBIDDEN = -1e9  # in place of a logit of −inf, which would make the entropy NaN


class TokenStats(NamedTuple):
    """One number for each response token."""

    logprobs: Tensor
    entropy: Tensor
    exact_kl: Tensor  # to the reference, over the whole vocabulary; zeros unless one was given
    log_kept_mass: Tensor  # of the tokens that top-p and top-k keep; zeros unless they were given

    @property
    def sampler_logprobs(self) -> Tensor:
        """What a sampler with these weights would report."""
        return self.logprobs - self.log_kept_mass


@dataclass(frozen=True)
class LazyLogits:
    """Next-token logits [N, vocabulary], kept as the factors that they are computed from."""

    states: Tensor  # [N, hidden]; or the logits themselves, where there is no weight
    weight: Tensor | None = None  # [vocabulary, hidden]
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None  # logits saturate at ±cap
    temperature: float = 1.0

    def __getitem__(self, rows: slice) -> Tensor:
        """These rows' logits, as a new fp32 tensor."""
        states = self.states[rows]
        logits = states.clamp(min=_FORBIDDEN) if self.weight is None else product(states, self.weight, self.bias)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap / self.temperature)
        return logits if self.scale == self.temperature else logits.mul_(self.scale / self.temperature)

    def to(self, dtype: torch.dtype) -> "LazyLogits":
        weight, bias = (None if part is None else part.to(dtype) for part in (self.weight, self.bias))
        return replace(self, states=self.states.to(dtype), weight=weight, bias=bias)

    def slope(self, logits: Tensor) -> Tensor | float:
        """The derivative of `logits` by the head's raw output."""
        slope = self.scale / self.temperature
        return slope if self.cap is None else slope * (1 - (logits * (self.temperature / self.cap)).square())


def token_stats(
    logits: LazyLogits,
    targets: Tensor,
    chunk_tokens: int,
    reference: LazyLogits | None = None,
    truncation: Truncation | None = None,
) -> TokenStats:
    """Log-probs of `targets` [N], entropies and exact KLs, all differentiable."""
    factors = (logits.states, logits.weight, logits.bias)
    return TokenStats(*_ChunkedStats.apply(*factors, logits, targets, chunk_tokens, reference, truncation))


class _ChunkedStats(torch.autograd.Function):
    """Recomputes each chunk's logits in the backward pass. An output that the loss ignores costs nothing.

    With p = softmax(z), the derivatives by z are: onehot − p for a log-prob, −p (log p + H) for the
    entropy H, and p (log p − log q − KL) for the KL to q.
    """

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        logits: LazyLogits,
        targets: Tensor,
        chunk_tokens: int,
        reference: LazyLogits | None,
        truncation: Truncation | None,
    ) -> tuple[Tensor, ...]:
        dtype = torch.promote_types(states.dtype, torch.float32)
        chosen, entropy, kl, kept = (states.new_zeros(len(states), dtype=dtype) for _ in TokenStats._fields)
        ctx.chunks = [slice(start, start + chunk_tokens) for start in range(0, len(states), chunk_tokens)]
        scratch = None  # on a CPU, new memory of this size costs more than the arithmetic in it
        for rows in ctx.chunks:
            logprobs = torch.log_softmax(chunk := logits[rows], -1, out=chunk)
            scratch = torch.empty_like(chunk) if scratch is None else scratch
            probs = torch.exp(logprobs, out=scratch[: len(chunk)])
            chosen[rows] = logprobs.gather(-1, targets[rows, None])[:, 0]
            if truncation:
                kept[rows] = truncation.log_kept_mass(probs, targets[rows])
            if reference is not None:
                kl[rows] = -reference[rows].log_softmax(-1).sub_(logprobs).mul_(probs).sum(-1)
            entropy[rows] = -logprobs.mul_(probs).sum(-1)
            del chunk, logprobs
        ctx.save_for_backward(states, weight, bias, targets, entropy, kl)
        ctx.settings, ctx.reference = replace(logits, states=torch.empty(0)), reference
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(kept)
        return chosen, entropy, kl, kept

    @staticmethod
    def backward(
        ctx: Any, by_logprob: Tensor | None, by_entropy: Tensor | None, by_kl: Tensor | None, _: None
    ) -> tuple[Tensor | None, ...]:
        states, weight, bias, targets, entropy, kl = ctx.saved_tensors
        logits = replace(ctx.settings, states=states, weight=weight, bias=bias)
        by_logprob = torch.zeros_like(entropy) if by_logprob is None else by_logprob
        states_grad = torch.empty_like(states)
        # Chunks add up in fp32: in bf16, a long sum rounds its later terms away.
        dtype = entropy.dtype
        # The head is the largest matrix, so an earlier micro-batch's gradient is added to where it lies.
        held = weight.grad if isinstance(weight, Parameter) and weight.dtype == dtype else None
        weight_grad = None
        if ctx.needs_input_grad[1]:
            weight_grad = torch.zeros_like(weight, dtype=dtype) if held is None else held
        bias_grad = torch.zeros_like(bias, dtype=dtype) if ctx.needs_input_grad[2] else None

        for rows in ctx.chunks:
            grad = logits[rows]
            slope = logits.slope(grad)
            logprobs = torch.log_softmax(grad, -1, out=grad)
            times_p = -by_logprob[rows, None]
            if by_entropy is not None:
                times_p = times_p - by_entropy[rows, None] * (logprobs + entropy[rows, None])
            if by_kl is not None and ctx.reference is not None:
                log_ratio = logprobs - ctx.reference[rows].log_softmax(-1)
                times_p = times_p + by_kl[rows, None] * (log_ratio - kl[rows, None])
            logprobs.exp_().mul_(times_p)
            grad.scatter_add_(-1, targets[rows, None], by_logprob[rows, None])
            grad = (grad if isinstance(slope, float) and slope == 1 else grad.mul_(slope)).to(states.dtype)

            states_grad[rows] = grad if weight is None else product(grad, weight.T)
            if weight_grad is not None and grad.dtype == dtype:
                weight_grad.addmm_(grad.T, states[rows])
            elif weight_grad is not None:
                weight_grad += grad.T @ states[rows]
            if bias_grad is not None:
                bias_grad += grad.sum(0, dtype=dtype)
            del grad, logprobs, times_p, slope  # or they would lie beside the next chunk
        return states_grad, weight_grad if held is None else None, bias_grad, None, None, None, None, None
