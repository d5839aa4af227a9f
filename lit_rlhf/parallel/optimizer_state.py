"""Any optimizer's state in a checkpoint, by the names of its parameters, so that it resumes on another layout."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_rlhf.parallel.storage import load_tensors
from lit_rlhf.parallel.untrusted import TensorReader


def named_state(module: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    return {
        f"optimizer.{name}.{key}": value
        for name, parameter in module.named_parameters()
        for key, value in optimizer.state.get(parameter, {}).items()
    }


def group_settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    """A scheduler works the next rate out from these."""
    return [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]


def load_state(module: nn.Module, optimizer: Optimizer, folder: Path, numbers: dict[str, Any]) -> None:
    """`numbers` is the part of the state that is no tensor."""
    if not optimizer.state:
        _make_state(optimizer)
        saved = {name.rpartition(".")[0] for name in (*TensorReader(folder).entries(), *numbers)}
        for name, parameter in module.named_parameters():
            if f"optimizer.{name}" not in saved:  # it had not been stepped yet
                optimizer.state.pop(parameter, None)
    for name, parameter in module.named_parameters():
        state = optimizer.state.get(parameter, {})
        state.update({key: numbers[full] for key in state if (full := f"optimizer.{name}.{key}") in numbers})
    if tensors := {name: value for name, value in named_state(module, optimizer).items() if isinstance(value, Tensor)}:
        load_tensors(tensors, folder)


def _make_state(optimizer: Optimizer) -> None:
    """Most optimizers make it in their first step, so take one that changes no weight."""
    rates = [group["lr"] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["lr"] = group["lr"] * 0
        for parameter in group["params"]:
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
    optimizer.step()
    optimizer.zero_grad()
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
