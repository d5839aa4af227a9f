"""The experts of a mixture, which transformers stacks in tensors that neither autocast nor our adapters reach."""

import copy
from functools import partial
from typing import Any

import torch
from torch import nn


def stacked_experts(model: nn.Module) -> list[nn.Module]:
    named = (part for part in model.modules() if "Experts" in type(part).__name__)
    return [part for part in named if any(weight.dim() == 3 for weight in part.parameters(recurse=False))]


def cast_experts(model: nn.Module, dtype: torch.dtype) -> None:
    """Let them compute in `dtype`, as autocast lets linear layers. A grouped product takes the type of its weights."""
    for experts in stacked_experts(model):
        experts.forward = partial(_forward, experts, dtype)


@torch.compiler.disable
def _forward(experts: nn.Module, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Any:
    twin = copy.copy(experts)
    vars(twin).update({name: weight.to(dtype) for name, weight in experts.named_parameters(recurse=False)})
    return type(experts).forward(twin, *args, **kwargs)
