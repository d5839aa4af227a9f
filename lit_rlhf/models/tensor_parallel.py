"""Tensor parallel: the plan that transformers ships with a model, in torch's own styles."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, SequenceParallel
from transformers import PreTrainedModel

from lit_rlhf.errors import UsageError, warn
from lit_rlhf.models.loading import layer_configs

_STYLES: dict[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": partial(ColwiseParallel, output_layouts=Replicate()),
    "colwise_rep": partial(ColwiseParallel, output_layouts=Replicate()),
    "rowwise_split_input": partial(RowwiseParallel, input_layouts=Replicate()),
    "rowwise_rep": partial(RowwiseParallel, input_layouts=Replicate()),
    # A norm over each head sees only this rank's heads. This style sums its gradient over the ranks.
    "replicated_with_grad_allreduce": partial(SequenceParallel, use_local_output=True),
}


def tensor_plan(backbone: PreTrainedModel) -> dict[nn.Module, ParallelStyle]:
    plan: dict[nn.Module, ParallelStyle] = {}
    for layer, style in _split_layers(backbone).values():
        parts = [layer]
        if hasattr(layer, "base_layer"):  # of an adapter's two matrices, the one on the split side is split too
            parts = [layer.base_layer, *(layer.lora_B if style.startswith("colwise") else layer.lora_A).values()]  # type: ignore[operator, union-attr, list-item]
        plan |= {part: _STYLES[style]() for part in parts}
    return plan


def check_tensor_parallel(backbone: PreTrainedModel, size: int) -> None:
    """Refuse a model that `size` ranks cannot split. One on the meta device will do."""
    config, layers = backbone.config.get_text_config(), _split_layers(backbone)
    if not layers:
        raise UsageError(f"transformers has no tensor parallel plan that fits {config.model_type}. Use FSDP2 alone.")
    counts = ("num_attention_heads", "num_key_value_heads")
    sizes = [(name, getattr(each, name, None)) for each in layer_configs(config) for name in counts]
    for name, (layer, style) in layers.items():
        side = "out_features" if style.startswith("colwise") else "in_features"
        sizes.append((f"{name}.{side}", getattr(layer, side, None)))
    for name, value in sizes:
        if value and value % size:
            raise UsageError(f"tensor_parallel_size {size} does not divide {config.model_type}'s {name}, {value}.")


def _split_layers(backbone: PreTrainedModel) -> dict[str, tuple[nn.Module, str]]:
    """Each layer that is to be split, with its style's name."""
    entries = backbone.config.get_text_config().base_model_tp_plan or {}
    modules = dict(backbone.named_modules())
    names = [*modules, *(name for name, _ in backbone.named_parameters())]
    by_parent: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        # Plans number no layer. They may name the embedding too, which FSDP2 alone shards here.
        pattern = re.sub(r"\.\d+\.", ".*.", name).removeprefix("language_model.").removeprefix("text_model.")
        if "*" in pattern and pattern in entries:
            by_parent[name.rpartition(".")[0]][name] = entries[pattern]

    layers: dict[str, tuple[nn.Module, str]] = {}
    for siblings in by_parent.values():
        # An attention or an MLP is split whole or not at all.
        if unknown := [name for name, style in siblings.items() if style not in _STYLES or name not in modules]:
            part = unknown[0].rpartition(".")[2]
            warn(f"Tensor parallel leaves the blocks that hold {part} whole; FSDP2 still shards them.")
        else:
            layers |= {name: (modules[name], style) for name, style in siblings.items()}
    return layers
