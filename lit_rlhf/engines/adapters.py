"""Gives an engine a LoRA adapter beside the base weights. Merged and cast to half precision, small updates vanish."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lit_rlhf.errors import warn
from lit_rlhf.host import Adapter, LoraFactors, Weights
from lit_rlhf.models.adapter_source import ADAPTER_CONFIG
from lit_rlhf.parallel import ranks


@dataclass
class AdapterSync:
    """Sends vLLM the base weights once and then only the adapter, or else merged weights. Every rank calls it."""

    adapter: Adapter | None
    dtype: torch.dtype
    obstacle: str | None = None  # why vLLM cannot take the adapter
    holds_base: bool = False
    _has_warned: bool = False

    def send(
        self,
        weights: Weights,
        send_whole: Callable[[Weights], None],
        send_adapter: Callable[[Adapter, LoraFactors], str | None],
    ) -> None:
        """`send_adapter` returns an obstacle if it met one, the same on all ranks."""
        if self.adapter is not None and self.obstacle is None:
            if not self.holds_base:
                send_whole(weights.base())
                self.holds_base = True
            self.obstacle = send_adapter(self.adapter, weights.lora_factors())
            if self.obstacle is None:
                return
        if self.obstacle and self.dtype != torch.float32 and not self._has_warned and ranks.rank() == 0:
            self._has_warned = True
            warn(
                f"vLLM gets the LoRA adapter merged into its weights, as {self.obstacle}. Half precision rounds "
                "small updates away, so early rollouts come from nearly the base model."
            )
        send_whole(weights)


def rank_or_layer_obstacle(adapter: Adapter, max_rank: int) -> str | None:
    if adapter.rank > max_rank:
        return f"its max_lora_rank is {max_rank}, and lora_rank is {adapter.rank}"
    if rearranged := [layer for layer, saved in adapter.saved_names.items() if saved is None]:
        return f"the model's files hold {rearranged[0]} in another layout"
    return None


def target_modules(adapter: Adapter) -> list[str]:
    return sorted({saved.rpartition(".")[2] for saved in adapter.saved_names.values() if saved})


def write_adapter(adapter: Adapter, factors: LoraFactors, dtype: torch.dtype, folder: Path) -> None:
    """In peft's format, which is the only way that vLLM takes one."""
    tensors = {
        f"base_model.model.{adapter.saved_names[layer]}.lora_{letter}.weight": matrix.to("cpu", dtype).contiguous()
        for layer, pair in factors.items()
        for letter, matrix in zip("AB", pair, strict=True)
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": adapter.rank, "lora_alpha": adapter.rank}  # B holds the scale
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config | {"target_modules": target_modules(adapter)}))


def attach_adapter(
    model: nn.Module, factors: LoraFactors, device: torch.device, dtype: torch.dtype
) -> list[RemovableHandle]:
    """Add the adapter's product to each of its layers' outputs, until the hooks are removed."""
    return [
        model.get_submodule(layer).register_forward_hook(partial(_adapt, down.to(device, dtype), up.to(device, dtype)))
        for layer, (down, up) in factors.items()
    ]


def _adapt(down: Tensor, up: Tensor, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    narrow = inputs[0].flatten(0, -2).to(down.dtype) @ down.T
    return torch.addmm(output.flatten(0, -2), narrow, up.T).view_as(output)
