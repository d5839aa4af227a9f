"""What a model's memory depends on."""

from dataclasses import dataclass, replace
from typing import Any, Self

from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lit_rlhf.host import ModelSource
from lit_rlhf.models.experts import count_of, experts_for_a_token, stacked_experts
from lit_rlhf.models.loading import backbone_of, layer_configs, load_config, load_skeleton
from lit_rlhf.models.norms import plain_norms
from lit_rlhf.models.packing import obstacle_by_design
from lit_rlhf.parallel.dims import ParallelDims


@dataclass(frozen=True)
class ModelSize:
    """All in numbers, not bytes."""

    parameters: int
    outer: int  # of those, the embeddings and the head, which tensor parallel leaves whole
    is_tied: bool  # whether the head is the embedding
    head: int  # of the outer ones, those that give logits; a critic has none
    adapters_per_rank: int  # LoRA's parameters at rank 1
    layers: int
    width: int
    mlp_width: int  # over the experts that a token visits
    vocabulary: int
    cache_width: int  # a token's keys and values, in one layer
    query_width: int
    normed_width: int  # of all that a layer's norms take in, for a token
    eager_heads: int  # those that hold a matrix of scores, as fused attention and ours do not
    has_plain_norms: bool = False  # which `shorten_norms` takes
    borrowed: int = 0  # of the outer ones, those that another stage of a pipeline keeps
    experts: int = 0  # of the parameters, those of a mixture's stacked experts
    experts_in_a_layer: int = 0
    routed_width: int = 0  # a token's states, once for each expert that it visits

    @classmethod
    def of(cls, source: ModelSource, lora_targets: tuple[str, ...] = (), with_head: bool = True) -> Self:
        """From the model's config alone."""
        config = load_config(source)
        is_scorer = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
        model = load_skeleton(source, AutoModelForSequenceClassification if is_scorer else AutoModelForCausalLM)
        return cls.of_model(model if with_head else backbone_of(model), lora_targets)

    @classmethod
    def of_model(cls, model: PreTrainedModel, lora_targets: tuple[str, ...] = ()) -> Self:
        """It may be sharded, or on the meta device."""
        text, head = model.config.get_text_config(), model.get_output_embeddings()
        outer = [part for part in model.modules() if isinstance(part, nn.Embedding)]
        if head is not None:
            outer.append(head)
        ends = tuple(f".{target}" for target in lora_targets) or ("",)
        adapted = [part for name, part in backbone_of(model).named_modules() if f".{name}".endswith(ends)]

        width, heads = _setting(text, "hidden_size"), _setting(text, "num_attention_heads")
        mlp_width = _setting(text, "moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim") or 4 * width
        head_width = _setting(text, "head_dim") or width // max(heads, 1)
        key_width = (_setting(text, "num_key_value_heads") or heads) * head_width
        visited, experts = experts_for_a_token(text), stacked_experts(model)
        shared_width = (
            _setting(text, "shared_expert_intermediate_size") or _setting(text, "n_shared_experts") * mlp_width
        )
        norms_heads = any(name.endswith(".q_norm") for name, _ in model.named_modules())
        return cls(
            parameters=_count(model),
            outer=_count(nn.ModuleList(outer)),
            is_tied=head is not None and head.weight is model.get_input_embeddings().weight,
            head=0 if head is None else _count(head),
            adapters_per_rank=sum(sum(part.weight.shape) for part in adapted if isinstance(part, nn.Linear | Conv1D)),
            layers=_setting(text, "num_hidden_layers") or 1,
            width=width,
            mlp_width=mlp_width * visited + shared_width if visited else mlp_width,
            vocabulary=_setting(text, "vocab_size"),
            cache_width=2 * key_width,
            query_width=heads * head_width,
            normed_width=2 * width + norms_heads * (heads * head_width + key_width),
            eager_heads=heads if text._attn_implementation == "eager" and obstacle_by_design(model) else 0,
            has_plain_norms=any(plain_norms(model)),
            experts=_count(nn.ModuleList(experts)),
            experts_in_a_layer=max(map(count_of, experts), default=0),
            routed_width=visited * width if experts else 0,
        )

    def layers_by_stage(self, stages: int) -> list[int]:
        """Each stage of a pipeline gets one, and the rest go one by one to whichever has the fewest weights."""
        counts, outer = [1] * stages, [self._outer_on(stage, stages) for stage in range(stages)]
        for _ in range(self.layers - stages):
            # Of equal ones the latest, which holds the activations of the fewest micro-batches.
            counts[min(reversed(range(stages)), key=lambda at: outer[at] + counts[at] * self.block)] += 1
        return counts

    def on_stage(self, stage: int, stages: int) -> Self:
        """The part that this stage computes with. On the last one, a tied head is only borrowed."""
        if stages == 1:
            return self
        layers, outer, is_last = self.layers_by_stage(stages)[stage], self._outer_on(stage, stages), stage == stages - 1
        return replace(
            self,
            parameters=outer + round(layers * self.block),
            outer=outer,
            is_tied=False,
            head=self.head * is_last,
            borrowed=self.head * (is_last and self.is_tied),
            adapters_per_rank=self.adapters_per_rank * layers // self.layers,
            experts=self.experts * layers // self.layers,
            layers=layers,
        )

    def _outer_on(self, stage: int, stages: int) -> int:
        embeddings = self.outer if self.is_tied else self.outer - self.head
        return embeddings * (stage == 0) + self.head * (stage == stages - 1)

    @property
    def block(self) -> float:
        return (self.parameters - self.outer) / self.layers

    def block_on(self, dims: ParallelDims) -> float:
        """What one rank gathers of a layer. Tensor parallel does not split experts."""
        experts = self.experts / self.layers
        return (self.block - experts) / dims.tensor_size + experts / dims.expert_size

    @property
    def live_in_a_layer(self) -> int:
        """For each token, where no gradient is wanted."""
        return 4 * self.width + 3 * self.mlp_width + 4 * self.routed_width


def _count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _setting(config: Any, *names: str) -> int:
    """The first of these that the architecture has as a number, or 0. Where layers differ, the largest."""
    layers = layer_configs(config)
    for name in names:
        values = (getattr(layer, name, None) for layer in layers)
        if largest := max((value for value in values if isinstance(value, int) and value > 0), default=0):
            return largest
    return 0
