"""LoRA adapters, through peft."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lit_rlhf.errors import UsageError, require_positive, suggest, warn
from lit_rlhf.models.experts import stacked_experts
from lit_rlhf.models.loading import backbone_of
from lit_rlhf.parallel.fsdp import whole

_ADAPTER = "default"


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: tuple[str, ...] = ()  # the ends of layers' names; none means all that can be adapted, but the head

    @classmethod
    def choose(cls, rank: int | None, alpha: float | None, targets: Any) -> "Lora | None":
        require_positive(lora_rank=rank or None, lora_alpha=alpha)
        if not rank:
            if alpha or targets:
                raise UsageError("lora_alpha and lora_targets need lora_rank.")
            return None
        if find_spec("peft") is None:
            raise UsageError("lora_rank needs peft: pip install peft")
        names = [targets] if isinstance(targets, str) else targets or ()
        return cls(rank, alpha or 2.0 * rank, tuple(name for name in names if name != "all-linear"))

    def peft_config(self, model: PreTrainedModel) -> Any:
        """A model on the meta device will do."""
        from peft import LoraConfig

        if stacked_experts(model):
            warn(f"LoRA leaves the experts of {model.config.model_type} frozen: only its linear layers get adapters.")
        # Not those that are frozen already, such as a vision tower.
        inner = {part for part in backbone_of(model).modules() if any(p.requires_grad for p in part.parameters())}
        layers = {name: part for name, part in model.named_modules() if _is_adaptable(part) and part in inner}
        for target in self.targets:
            if not any(f".{name}".endswith(f".{target}") for name in layers):
                known = sorted({name.rpartition(".")[2] for name in layers})
                advice = suggest(target, known) or f" It has {', '.join(known)}."
                raise UsageError(f"lora_targets: {model.config.model_type} has no linear layer {target!r}.{advice}")
        ends = tuple(f".{target}" for target in self.targets) or ("",)
        # A number at the end is a place in a `Sequential`, whose neighbour may be an activation.
        patterns = {
            re.sub(r"\d+(?=\D)|(?<![.\d])\d+", r"\\d+", re.escape(name)) for name in layers if f".{name}".endswith(ends)
        }
        return LoraConfig(
            r=self.rank,
            lora_alpha=self.alpha,
            target_modules="|".join(sorted(patterns)),
            fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
        )

    def attach(self, model: PreTrainedModel) -> None:
        """Freeze the model and add adapters, which start alike on every rank."""
        from peft import inject_adapter_in_model

        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            inject_adapter_in_model(self.peft_config(model), model, _ADAPTER)


def _is_adaptable(layer: nn.Module) -> bool:
    """Some subclasses of `Linear` return more than its product, or another one."""
    return isinstance(layer, (nn.Linear, Conv1D)) and not type(layer).__name__.endswith(("Router", "GroupedLinear"))


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if hasattr(layer, "lora_A")}


def adapter_rank(layer: Any) -> int:
    return layer.r[_ADAPTER]


def factors(layer: Any) -> tuple[Tensor, Tensor]:
    """The adapter's A, and its B times the scale. On shards, this is a collective."""
    down, up = (whole(matrices[_ADAPTER].weight.detach()) for matrices in (layer.lora_A, layer.lora_B))
    return down, up * layer.scaling[_ADAPTER]


def weight_change(layer: Any) -> Tensor:
    """What the adapter adds to its layer's weight."""
    down, up = factors(layer)
    change = up @ down
    return change.T if layer.fan_in_fan_out else change


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    # By their scale: peft's own switch changes `requires_grad`, which FSDP2 reads once and keeps.
    layers = adapted_layers(model).values()
    for layer in layers:
        layer.set_scale(_ADAPTER, 0.0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale(_ADAPTER, 1.0)
