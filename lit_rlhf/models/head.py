"""From hidden states to log-probs, with no more than one chunk of logits alive at a time."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from lit_rlhf.models.onednn import product
from lit_rlhf.models.sampling_mask import SamplingMask

_FORBIDDEN = -1e9  # in place of a logit of −inf, which would make the entropy NaN
_LEAST_MASS = torch.finfo(torch.float32).tiny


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
    mask: SamplingMask | None = None,
) -> TokenStats:
    """Log-probs of `targets` [N], entropies, exact KLs and the mass in `mask`, all differentiable."""
    factors = (logits.states, logits.weight, logits.bias)
    return TokenStats(*_ChunkedStats.apply(*factors, logits, targets, chunk_tokens, reference, mask))


class _ChunkedStats(torch.autograd.Function):
    """Recomputes each chunk's logits in the backward pass. An output that the loss ignores costs nothing.

    With p = softmax(z), the derivatives by z are: onehot − p for a log-prob, −p (log p + H) for the
    entropy H, p (log p − log q − KL) for the KL to q, and for the log of a mask's mass, p renormalised over it, less p.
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
        mask: SamplingMask | None,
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
            if mask is not None:
                mass = torch.cat([_mass(inside) for _, inside in mask[rows].pieces(probs)])[:, 0]
                kept[rows] = mass.log().maximum(chosen[rows])  # or rounding could give a probability above 1
            if reference is not None:
                kl[rows] = -reference[rows].log_softmax(-1).sub_(logprobs).mul_(probs).sum(-1)
            entropy[rows] = -logprobs.mul_(probs).sum(-1)
            del chunk, logprobs
        ctx.save_for_backward(states, weight, bias, targets, entropy, kl)
        ctx.settings, ctx.reference, ctx.mask = replace(logits, states=torch.empty(0)), reference, mask
        ctx.set_materialize_grads(False)
        if mask is None:
            ctx.mark_non_differentiable(kept)
        return chosen, entropy, kl, kept

    @staticmethod
    def backward(
        ctx: Any, by_logprob: Tensor | None, by_entropy: Tensor | None, by_kl: Tensor | None, by_kept: Tensor | None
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
            if by_kept is None:
                logprobs.exp_().mul_(times_p)
            else:
                _weigh_with_mask(logprobs.exp_(), times_p, by_kept[rows, None], ctx.mask[rows])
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


def _mass(probs: Tensor) -> Tensor:
    return probs.sum(-1, keepdim=True).clamp(min=_LEAST_MASS)


def _weigh_with_mask(probs: Tensor, times_p: Tensor, by_kept: Tensor, mask: SamplingMask) -> None:
    """Turn `probs` into their part of the gradient, in place."""
    for rows, inside in mask.pieces(probs):
        probs[rows].mul_(times_p[rows] - by_kept[rows]).addcmul_(inside.div_(_mass(inside)), by_kept[rows])
