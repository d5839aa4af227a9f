"""fp32 matrix products on a CPU through oneDNN, in the cases where it is much faster than torch's choice, MKL."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from lit_rlhf.models.norms import forward_of_norm

_SMALLEST = 2**16  # numbers in a matrix that is worth the call
_WIDE = 2**14  # outputs, from which MKL is slow on AMD with any instruction set


@contextmanager
def laid_out_for_decoding(model: nn.Module, rows: int) -> Iterator[None]:
    """Products of a few rows gain most from a copy of the weights in oneDNN's layout. Gradients take its room later."""
    layers = [layer for layer in _linear_layers(model) if _is_present() and _suits(layer.weight)]
    try:
        for layer in layers:
            laid_out = torch.ops.mkldnn._reorder_linear_weight(_weight(layer), rows)
            layer.forward = partial(_linear, weight=laid_out, bias=layer.bias)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def speed_up_products(model: nn.Module) -> None:
    """For a model on the CPU."""
    for layer in _linear_layers(model) if _outruns_mkl() else ():
        layer.forward = partial(_forward, layer)


def restore_products(model: nn.Module) -> None:
    """For torch.compile, which chooses its own kernels, and would take each of these layers for a new kind."""
    for layer in model.modules():
        if getattr(vars(layer).get("forward"), "func", None) in (_forward, forward_of_norm):
            del layer.forward


def product(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear`, where no gradient is wanted."""
    is_faster = _outruns_mkl() or (_is_on_amd() and len(weight) >= _WIDE)
    return (_linear if is_faster and _takes(states, weight) and not torch.is_grad_enabled() else linear)(
        states, weight, bias
    )


def _forward(layer: Any, states: Tensor) -> Tensor:
    if not _takes(states, layer.weight):
        return type(layer).forward(layer, states)
    return _Linear.apply(states, layer.weight, layer.bias, type(layer) is Conv1D)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool) -> Tensor:
        ctx.save_for_backward(states if weight.requires_grad else None, weight)
        ctx.is_transposed = is_transposed
        return _linear(states, weight.T if is_transposed else weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (states, weight), rows = ctx.saved_tensors, grad.flatten(0, -2)
        grads: list[Tensor | None] = [None] * 4
        if ctx.needs_input_grad[0]:
            grads[0] = _linear(grad, weight if ctx.is_transposed else weight.T)
        if ctx.needs_input_grad[1]:
            factors = (states.flatten(0, -2).T, rows.T)
            grads[1] = _linear(*(factors if ctx.is_transposed else factors[::-1]))
        if ctx.needs_input_grad[2]:
            grads[2] = rows.sum(0)
        return tuple(grads)


def _linear(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")


def _linear_layers(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if type(layer) in (nn.Linear, Conv1D) and "forward" not in vars(layer)]


def _weight(layer: Any) -> Tensor:
    return layer.weight.T if type(layer) is Conv1D else layer.weight


def _takes(states: Tensor, weight: Tensor) -> bool:
    is_fp32 = not torch.is_autocast_enabled("cpu")
    return is_fp32 and _suits(weight) and states.dim() > 1 and states.numel() > 0


def _suits(weight: Tensor) -> bool:
    is_plain = type(weight) in (Tensor, nn.Parameter)  # not split over ranks
    return is_plain and weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _SMALLEST


@cache
def _is_present() -> bool:
    """These are the operators of torch's own compiler, which no release promises to keep."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return is_x86 and all(hasattr(torch.ops.mkldnn, name) for name in ("_reorder_linear_weight", "_linear_pointwise"))


@cache
def _outruns_mkl() -> bool:
    """MKL leaves AMD's AVX-512 unused."""
    return _is_on_amd() and torch.backends.cpu.get_cpu_capability() == "AVX512"


@cache
def _is_on_amd() -> bool:
    maker = info.read_text() if (info := Path("/proc/cpuinfo")).exists() else platform.processor()
    return _is_present() and "AuthenticAMD" in maker
