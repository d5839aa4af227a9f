"""Finds the fastest way in which a model computes, on prompts with images, what its plain forward pass does."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from lit_rlhf.errors import UsageError, first_line, warn
from lit_rlhf.images import ImageFile, MultimodalIds
from lit_rlhf.models.layout import Layout, Sequences, padded
from lit_rlhf.models.packing import Packing, agree, hidden_states
from lit_rlhf.models.processor import Processor
from lit_rlhf.models.vision import PACKED, PADDED, PLAIN, Vision

_SIZES = ((224, 56), (56, 168))  # narrow, so that a model which cuts images into tiles gets few
_SLOWER = {
    PADDED: "A packed row changes what {} makes of an image; using slower padded rows.",
    PLAIN: "{} takes images only through its plain forward pass; using a slower pass for each sequence.",
}


@torch.no_grad()
def probe_vision(vision: Vision, packing: Packing) -> Packing:
    """`packing` is what the model takes for text. Networks of one source share the result."""
    paths, name = vision.processor.fast_paths, vision.source.name
    if name not in paths:
        with tempfile.TemporaryDirectory() as folder, _exact_convolutions():
            paths[name] = _fastest_path(vision, packing, _draw(Path(folder)))
        if paths[name] == PLAIN or (paths[name] == PADDED and packing.longest):
            warn(_SLOWER[paths[name]].format(vision.backbone.config.model_type))
    if paths[name] == PACKED:
        return packing
    return replace(
        packing, longest=0, takes_segments=False, takes_padding=packing.takes_padding and paths[name] != PLAIN
    )


@contextmanager
def _exact_convolutions() -> Iterator[None]:
    """A tower begins with one, which cuDNN may round to TF32 for one number of images and not for another."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = before


def _fastest_path(vision: Vision, packing: Packing, images: list[ImageFile]) -> str:
    backbone, processor = vision.backbone, vision.processor
    first, second, third = _plain_tokens(processor)
    try:
        text = f"a {processor.image_token} b {processor.image_token} a"
        own = processor(text, [each.decode() for each in images], "A trial image")
        prompt = MultimodalIds(own["input_ids"][0].tolist(), images)
        response = (first, second, third)
        expected = _plain_pass(vision, own, response)
    except (ValueError, TypeError, RuntimeError, LookupError) as error:
        raise UsageError(
            f"{vision.source.name} fails on an image from {processor.source.name}'s processor: {first_line(error)}"
        ) from error

    def agrees(layout: Layout, path: str) -> bool:
        try:
            return agree(hidden_states(backbone, vision.add_to(layout, None, path))[-len(response) :], expected)
        except (ValueError, TypeError, RuntimeError, LookupError, AttributeError):
            return False

    # The response in question comes last, after a prompt without images and a neighbour in its group.
    mixed = Sequences(((second, first), prompt, prompt), ((first, third), (third, third), response), len(response))
    if packing.longest >= mixed.longest and agrees(packing.lay_out(mixed, backbone), PACKED):
        return PACKED
    if packing.takes_padding and agrees(padded(mixed, backbone.device), PADDED):
        return PADDED
    if agrees(padded(Sequences((prompt,), (response,), len(response)), backbone.device), PLAIN):
        return PLAIN
    raise UsageError(
        f"Training on images is not supported for {backbone.config.model_type}, which needs inputs of its own."
    )


def _plain_pass(vision: Vision, inputs: dict[str, Tensor], response: tuple[int, ...]) -> Tensor:
    """On the processor's own output, continued as `generate` would."""
    device, tail = vision.backbone.device, torch.tensor([response[:-1]])
    tails = {"input_ids": tail, "attention_mask": torch.ones_like(tail)}
    tails |= dict.fromkeys(vision.processor.token_types, torch.zeros_like(tail))
    whole = {name: torch.cat([each, tails[name]], 1) if name in tails else each for name, each in inputs.items()}
    on_device = {name: each.to(device) for name, each in whole.items()}
    return vision.backbone(**on_device, use_cache=False).last_hidden_state[0, -len(response) :]


def _plain_tokens(processor: Processor) -> list[int]:
    return [token for token in range(3 + len(processor.reserved_ids)) if token not in processor.reserved_ids][:3]


def _draw(folder: Path) -> list[ImageFile]:
    images = []
    for number, size in enumerate(_SIZES):
        Image.effect_mandelbrot(size, (-2, -1, 0.5, 1), 30).save(path := folder / f"{number}.png")
        images.append(ImageFile(str(path), "A trial image", *size))
    return images
