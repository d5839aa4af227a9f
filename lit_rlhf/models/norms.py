"""transformers spells an RMS norm out in seven operations, most of them in fp32, and keeps two of their results."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm


def fuse_norms(model: nn.Module) -> None:
    """For a GPU, where torch has one kernel for it."""
    for name, norm in plain_norms(model):
        fused: Any = nn.RMSNorm(len(norm.weight), norm.variance_epsilon, device="meta")
        fused.weight, fused.variance_epsilon = norm.weight, norm.variance_epsilon  # some layers read both
        model.set_submodule(name, fused)


def shorten_norms(model: nn.Module) -> None:
    """For a CPU, where it has none."""
    for _, norm in plain_norms(model):
        norm.forward = partial(forward_of_norm, norm)


def forward_of_norm(norm: Any, states: Tensor) -> Tensor:
    if not (states.is_cpu and states.dtype == norm.weight.dtype == torch.float32):
        return type(norm).forward(norm, states)
    if torch.is_grad_enabled():
        return RMSNorm.apply(states, norm.weight, norm.variance_epsilon)
    return RMSNorm.output(states, _scale(states, norm.variance_epsilon), norm.weight)


def _scale(states: Tensor, epsilon: float) -> Tensor:
    squares = torch.linalg.vector_norm(states, dim=-1, keepdim=True).square_()
    return squares.div_(states.shape[-1]).add_(epsilon).rsqrt_()


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = _scale(states, epsilon)
        ctx.save_for_backward(states, scale, weight)
        return RMSNorm.output(states, scale, weight)

    @staticmethod
    def output(states: Tensor, scale: Tensor, weight: Tensor) -> Tensor:
        return (states * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        states, scale, weight = ctx.saved_tensors
        terms = (grad * states).mul_(scale)
        along = (terms @ weight)[..., None].mul_(scale.square() / len(weight))
        weight_grad = terms.reshape(-1, len(weight)).sum(0) if ctx.needs_input_grad[1] else None
        return torch.mul(grad, weight, out=terms).mul_(scale).addcmul_(states, along, value=-1), weight_grad, None


def plain_norms(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Each architecture has a class of its own, and some compute otherwise. These are the copies of Llama's."""
    norms: dict[str, Any] = {name: part for name, part in model.named_modules() if "RMSNorm" in type(part).__name__}
    for name, norm in norms.items():
        if _code(type(norm)) == _code(LlamaRMSNorm) and norm.weight.dim() == 1:
            yield name, norm


def _code(kind: type[nn.Module]) -> tuple[Any, ...]:
    code = inspect.unwrap(kind.forward).__code__
    return code.co_code, code.co_names, code.co_consts
