"""What a model's memory depends on, read from one that is built on the meta device."""

from dataclasses import dataclass
from typing import Any, Self

from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.pytorch_utils import Conv1D

from lit_rlhf.host import ModelSource
from lit_rlhf.models.loading import backbone_of, load_config, load_skeleton


@dataclass(frozen=True)
class ModelSize:
    """All in numbers, not bytes."""

    parameters: int
    outer: int  # of those, the embeddings and the head, which tensor parallel leaves whole
    adapters_per_rank: int  # LoRA's parameters at rank 1
    layers: int
    width: int
    mlp_width: int  # over the experts that a token visits
    vocabulary: int
    cache_width: int  # a token's keys and values, in one layer
    eager_heads: int  # those that hold a matrix of scores, as fused attention does not

    @classmethod
    def of(cls, source: ModelSource, lora_targets: tuple[str, ...] = (), with_head: bool = True) -> Self:
        config = load_config(source)
        is_scorer = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
        model = load_skeleton(source, AutoModelForSequenceClassification if is_scorer else AutoModelForCausalLM)
        kept, text = model if with_head else backbone_of(model), config.get_text_config()
        outer = [part for part in kept.modules() if isinstance(part, nn.Embedding)]
        if with_head and (head := model.get_output_embeddings()) is not None:
            outer.append(head)
        ends = tuple(f".{target}" for target in lora_targets) or ("",)
        adapted = [part for name, part in backbone_of(model).named_modules() if f".{name}".endswith(ends)]

        width, heads = _setting(text, "hidden_size"), _setting(text, "num_attention_heads")
        mlp_width = _setting(text, "moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim") or 4 * width
        head_width = _setting(text, "head_dim") or width // max(heads, 1)
        return cls(
            parameters=_count(kept),
            outer=_count(nn.ModuleList(outer)),
            adapters_per_rank=sum(sum(part.weight.shape) for part in adapted if isinstance(part, nn.Linear | Conv1D)),
            layers=_setting(text, "num_hidden_layers") or 1,
            width=width,
            mlp_width=mlp_width * (_setting(text, "num_experts_per_tok") or 1),
            vocabulary=_setting(text, "vocab_size"),
            cache_width=2 * (_setting(text, "num_key_value_heads") or heads) * head_width,
            eager_heads=heads if model.config.get_text_config()._attn_implementation == "eager" else 0,
        )

    @property
    def block(self) -> float:
        return (self.parameters - self.outer) / self.layers

    @property
    def saved_by_a_layer(self) -> int:
        """For each token, until the backward pass, without any matrix of attention scores."""
        return 10 * self.width + 3 * self.mlp_width

    @property
    def live_in_a_layer(self) -> int:
        """For each token, where no gradient is wanted."""
        return 4 * self.width + 3 * self.mlp_width


def _count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _setting(config: Any, *names: str) -> int:
    """The first of these that the architecture has as one number, or 0."""
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), 0)
