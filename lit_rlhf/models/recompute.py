"""Keeps fewer activations, at next to no cost.

A norm's output, or a gated unit's, is one element-wise operation on tensors that autograd keeps anyway. What
attention joins together is a copy of such tensors.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lit_rlhf.models.norms import RMSNorm

_RECIPES: dict[str, Callable[[Any], Tensor]] = {
    "MulBackward0": lambda node: node._saved_self * node._saved_other,
    "RMSNormBackward": lambda node: RMSNorm.output(*node.saved_tensors),
    "SiluBackward0": lambda node: torch.nn.functional.silu(node._saved_self),
    "GeluBackward0": lambda node: torch.nn.functional.gelu(node._saved_self, approximate=node._saved_approximate),
}


def recomputing_cheap_activations() -> AbstractContextManager[Any]:
    """Around a forward pass."""
    return torch.autograd.graph.saved_tensors_hooks(_keep, lambda restore: restore())


def joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    """`torch.cat`, whose result autograd is not to keep."""
    whole = torch.cat(list(parts), dim)
    if whole.requires_grad:
        vars(whole)["rejoin"] = partial(torch.cat, [part.detach() for part in parts], dim)
    return whole


def _keep(tensor: Tensor) -> Callable[[], Tensor]:
    base = tensor if tensor._base is None else tensor._base
    if (rejoin := vars(base).get("rejoin")) and base._version == 0:
        view = tensor.shape, tensor.stride(), tensor.storage_offset()
        return lambda: rejoin().as_strided(*view)
    node, shape = tensor.grad_fn, tensor.shape
    if node and node.name() == "ViewBackward0":  # as a linear layer makes of its input
        node = node.next_functions[0][0]
    if node and (recipe := _RECIPES.get(node.name())):
        has_operands = all(source for source, _ in node.next_functions)  # a product keeps both only if both learn
        if has_operands and type(tensor) is Tensor and tensor._version == 0:
            return lambda: recipe(node).reshape(shape)
    kept = tensor.detach()  # with its graph, a saved output would hold itself alive
    return lambda: kept
