"""The experts of a mixture, which transformers stacks in tensors that neither autocast nor our adapters reach."""

from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_FOR_A_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_topk")


def stacked_experts(model: nn.Module) -> list[nn.Module]:
    named = (part for part in model.modules() if "Experts" in type(part).__name__)
    return [part for part in named if any(weight.dim() == 3 for weight in part.parameters(recurse=False))]


def count_of(experts: nn.Module) -> int:
    return next(len(weight) for weight in experts.parameters(recurse=False) if weight.dim() == 3)


def takes_choices(experts: nn.Module) -> bool:
    """Whether they have transformers' common arguments: the states, each token's experts, and their weights."""
    return hasattr(experts, "has_gate")


def is_mixture(config: PreTrainedConfig) -> bool:
    counts = (getattr(config.get_text_config(), name, None) for name in _COUNTS)
    return any(isinstance(count, int) and count > 1 for count in counts)


def experts_for_a_token(config: PreTrainedConfig) -> int:
    """0 for a dense model."""
    values = (getattr(config.get_text_config(), name, None) for name in _FOR_A_TOKEN)
    return next((value for value in values if isinstance(value, int)), 0)


def cast_experts(model: nn.Module, dtype: torch.dtype) -> None:
    """Let them compute in `dtype`, as autocast lets linear layers. A grouped product takes the type of its weights."""
    for experts in stacked_experts(model):
        experts.forward = partial(_forward, experts, dtype)


def twin_of(experts: nn.Module, **attributes: Any) -> nn.Module:
    """For their class's `forward`, to compute with other weights."""
    twin = object.__new__(type(experts))
    vars(twin).update(vars(experts), **attributes)
    return twin


@torch.compiler.disable
def _forward(experts: nn.Module, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Any:
    weights = {name: weight.to(dtype) for name, weight in experts.named_parameters(recurse=False)}
    return type(experts).forward(twin_of(experts, **weights), *args, **kwargs)
