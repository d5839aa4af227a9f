"""Gives a vision-language model the images of a batch: their features, their positions and their token types.

Each image goes through the vision tower by itself, so that its features can be kept and shared by a group.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

from lit_rlhf.host import ModelSource
from lit_rlhf.images import ImageFile, images_of
from lit_rlhf.models.layout import Layout, Span
from lit_rlhf.models.loading import tower_weights
from lit_rlhf.models.processor import Processor, placed
from lit_rlhf.parallel.transfer import to_device

PACKED, PADDED, PLAIN = "packed", "padded", "plain"  # the ways to run prompts with images, the fastest first
_UNUSED_OUTPUTS = ("last_hidden_state", "hidden_states", "attentions")


class Encoded(NamedTuple):
    """One image, after the vision tower."""

    kind: type  # of the tower's output
    features: dict[str, Any]
    shapes: dict[str, Tensor]  # what the model derives its positions from, on the host


class Vision:
    """`user` tells apart those who share the run's cache but would not compute the very same features."""

    def __init__(self, backbone: PreTrainedModel, source: ModelSource, user: str = "") -> None:
        self.backbone, self.source, self.user = backbone, source, user
        self.processor: Processor = source.processor

    @property
    def path(self) -> str:
        return self.processor.fast_paths.get(self.source.name, PLAIN)

    def add_to(self, layout: Layout, dtype: torch.dtype | None, path: str | None = None) -> Layout:
        """`dtype` is the one that the model computes in. With None, no features are kept."""
        return replace(layout, inputs=layout.inputs | self.inputs(layout.inputs, layout.spans, dtype, path))

    def inputs(
        self, text: dict[str, Any], spans: Sequence[Span], dtype: torch.dtype | None, path: str | None = None
    ) -> dict[str, Any]:
        """What the model needs besides `text`, which holds input_ids and perhaps position_ids."""
        ids, spans = text["input_ids"], [span for span in spans if images_of(span.prompt)]
        images = [image for span in spans for image in images_of(span.prompt)]
        if not images:
            return {}
        if (path or self.path) == PLAIN:
            return self.processor.plain_inputs(ids, images, self._weights_dtype)

        inputs: dict[str, Any] = self.processor.types_of(ids)
        distinct = {image.path: image for image in images}
        encoded = {name: self._encode(image, ids.device, dtype) for name, image in distinct.items()}
        inputs["mm_encoder_outputs"] = {"image": _joined([encoded[image.path] for image in images])}
        if hasattr(self.backbone, "get_rope_index"):
            shift = torch.zeros(3, ids.numel(), dtype=torch.long)
            for prompt, start, stop in spans:
                within, after = self._shift(prompt, [encoded[image.path] for image in images_of(prompt)])
                shift[:, start : start + len(prompt)], shift[:, start + len(prompt) : stop] = within, after
            positions = text.get("position_ids", torch.arange(ids.shape[1], device=ids.device))
            inputs["position_ids"] = positions + to_device(shift.view(3, *ids.shape), ids.device)
        return inputs

    def zero(self) -> Tensor | float:
        """It depends on all that the tower trains. FSDP2 needs a gradient for the same weights on every rank."""
        return sum(weight.flatten()[0] for weight in tower_weights(self.backbone) if weight.requires_grad) * 0.0

    def _encode(self, image: ImageFile, device: torch.device, dtype: torch.dtype | None) -> Encoded:
        if self.source.trains_vision_tower or dtype is None:
            return self._through_tower(image, device)

        @torch.no_grad()
        def for_keeping() -> Encoded:
            return tree_map_only(Tensor, Tensor.cpu, self._through_tower(image, device))

        kept = self.processor.cache.get((self.source.name, self.user, dtype, image.path), for_keeping)
        return kept._replace(features=tree_map_only(Tensor, lambda each: to_device(each, device), kept.features))

    def _through_tower(self, image: ImageFile, device: torch.device) -> Encoded:
        pixels, encode = self.processor.pixels([image]), self.backbone.get_image_features
        output = encode(**placed(_taken_by(encode, pixels), device, self._weights_dtype), return_dict=True)
        fields = vars(output).items()
        features = {name: value for name, value in fields if value is not None and name not in _UNUSED_OUTPUTS}
        return Encoded(type(output), features, _taken_by(getattr(self.backbone, "get_rope_index", None), pixels))

    def _shift(self, prompt: Sequence[int], images: Sequence[Encoded]) -> tuple[Tensor, Tensor]:
        """How far M-RoPE's three positions are from a plain count: within the prompt, and after it."""
        ids, rope_index = torch.tensor([list(prompt)]), self.backbone.get_rope_index
        shapes = {name: torch.cat([image.shapes[name] for image in images]) for name in images[0].shapes}
        positions, after = rope_index(input_ids=ids, **_taken_by(rope_index, self.processor.types_of(ids)), **shapes)
        return positions[-3:, 0] - torch.arange(len(prompt)), after

    @property
    def _weights_dtype(self) -> torch.dtype:
        return self.backbone.get_input_embeddings().weight.dtype


def _taken_by(function: Callable[..., Any] | None, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    names = inspect.signature(function).parameters if function else {}
    return {name: value for name, value in inputs.items() if name in names}


def _joined(images: Sequence[Encoded]) -> Any:
    """As if the tower had taken them together. Other lists than the main output's are by layer, as Qwen3-VL's are."""

    def join(parts: Sequence[Any]) -> Any:
        return torch.cat(list(parts)) if torch.is_tensor(parts[0]) else [each for part in parts for each in part]

    fields = {}
    for name, first in images[0].features.items():
        parts = [image.features[name] for image in images]
        is_by_layer = name != "pooler_output" and not torch.is_tensor(first)
        fields[name] = list(map(join, zip(*parts, strict=True))) if is_by_layer else join(parts)
    return images[0].kind(**fields)
