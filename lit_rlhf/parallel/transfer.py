"""Copies to a device that do not make the host wait for it."""

from typing import Any

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A plain `to` would wait until the device has done all that is queued."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def indices(values: Any, device: torch.device) -> Tensor:
    return to_device(torch.as_tensor(values, dtype=torch.long, device="cpu"), device)
