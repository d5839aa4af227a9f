"""Prompts with images for vLLM, which runs the model's processor itself."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from lit_rlhf.engines.base import Completion, Request, Sampling
from lit_rlhf.engines.vllm_options import (
    list_width,
    read_experts,
    read_kept,
    read_output,
    sampling_options,
    to_completion,
)
from lit_rlhf.errors import EngineError, UsageError
from lit_rlhf.host import ModelSource
from lit_rlhf.images import ImageFile, MultimodalIds, images_of
from lit_rlhf.models.loading import load_config

IMAGE_ROUTE = "/inference/v1/generate"  # /v1/completions takes no images, and a chat no token ids
_TILED_MODELS = ("idefics3", "smolvlm")  # for which vLLM takes only tiles of the vision tower's own size


def require_full_tiles(source: ModelSource) -> None:
    """vLLM would start, and then fail on a tensor's shape at the first image."""
    if source.processor is None or (config := load_config(source)).model_type not in _TILED_MODELS:
        return
    tile, needed = (
        source.processor.hf_processor.image_processor.max_image_size["longest_edge"],
        config.vision_config.image_size,
    )
    if tile != needed:
        raise UsageError(
            f"vLLM takes the image tiles of {source.name} only at {needed} pixels, but the processor makes them "
            f"{tile}. Use --data.engine TorchEngine, or in data.processor_args set max_image_size to "
            f"{{longest_edge: {needed}}}, with the model's own image_seq_len."
        )


def image_arguments(source: ModelSource) -> dict[str, Any]:
    """Of `vllm.LLM`."""
    if source.processor is None:  # or a multimodal model needs its processor's files, and room for images
        return {"language_model_only": True}
    limits = {"image": source.processor.most_images, "video": 0, "audio": 0}
    # The processor is to normalise the pixels. vLLM's own kernel for that knows neither its defaults nor its arguments.
    processing = {"mm_processor_kwargs": source.processor.args, "mm_device_do_normalize": False}
    return {"limit_mm_per_prompt": limits} | processing


def vllm_prompts(requests: Sequence[Request]) -> Iterator[dict[str, Any]]:
    """One at a time, as a batch's photos take gigabytes. Neighbours in a group share theirs."""
    decode = lru_cache(1)(lambda images: list(map(ImageFile.decode, images)))
    for ids in (request.prompt for request in requests):
        if isinstance(ids, MultimodalIds):
            yield {"prompt_token_ids": list(ids.unexpanded), "multi_modal_data": {"image": decode(ids.images)}}
        else:
            yield {"prompt_token_ids": list(ids)}


def read_result(result: Any, request: Request, sampling: Sampling) -> Completion:
    if images_of(request.prompt):
        _require_same_prompt(request, result.prompt_token_ids)
    return read_output(result, sampling)


def _require_same_prompt(request: Request, theirs: Sequence[int]) -> None:
    if list(theirs) != list(request.prompt):
        raise EngineError(
            f"vLLM made other tokens of {images_of(request.prompt)[0].origin} than the trainer, {len(theirs)} against "
            f"{len(request.prompt)}. Its processor must have the same arguments. Or use TorchEngine."
        )


def require_image_server(url: str, model_config: Mapping[str, Any], source: ModelSource) -> None:
    theirs, ours = model_config.get("multimodal_config") or {}, source.processor.args
    if theirs.get("mm_device_do_normalize"):
        raise UsageError(f"{url} must be started with --no-mm-device-do-normalize, to see images as the trainer does.")
    if (theirs.get("mm_processor_kwargs") or {}) != ours:
        raise UsageError(
            f"{url} must be started with --mm-processor-kwargs '{json.dumps(ours)}', as in processor_args."
        )


def image_request(request: Request, sampling: Sampling, url_of: Callable[[ImageFile], str]) -> dict[str, Any]:
    """The body for `IMAGE_ROUTE`."""
    assert isinstance(request.prompt, MultimodalIds)
    return {
        "token_ids": list(request.prompt.unexpanded),
        "content_parts": [{"type": "image_url", "url": url_of(image)} for image in request.prompt.images],
        "sampling_params": sampling_options(request, sampling),
        "return_token_ids": True,
    }


def read_image_reply(reply: Any, request: Request, sampling: Sampling, may_abort: bool) -> Completion:
    choice, width = reply["choices"][0], list_width(sampling)
    steps = (choice["logprobs"] or {}).get("content") or []
    done = to_completion(
        choice["token_ids"] or [], [step["logprob"] for step in steps], choice["finish_reason"], may_abort
    )
    if done.ids:
        _require_same_prompt(request, reply["prompt_token_ids"])
    likeliest = [{each["token_id"]: each["logprob"] for each in step["top_logprobs"]} for step in steps if width]
    return replace(done, kept=read_kept(likeliest, width), experts=read_experts(choice.get("routed_experts")))
