"""An optimizer's gradients, sharded or not."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from lit_rlhf.parallel.fsdp import local, total_norm


def gradients(optimizer: Optimizer) -> list[Tensor]:
    """Dense tensors that share the gradients' memory."""
    parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    for parameter in parameters:
        if parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
    return [p.grad.values() if p.grad.is_sparse else p.grad for p in parameters]


def gradient_norm(*optimizers: Optimizer) -> Tensor:
    return total_norm(gradient for optimizer in optimizers for gradient in gradients(optimizer))


def clip_gradients(optimizer: Optimizer, max_norm: float, norm: Tensor) -> None:
    """Scale gradients whose norm is `norm` down to `max_norm`."""
    if shards := [local(gradient) for gradient in gradients(optimizer)]:
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        torch._foreach_mul_(shards, factor.to(shards[0].device))  # offloaded gradients lie apart from their norm
