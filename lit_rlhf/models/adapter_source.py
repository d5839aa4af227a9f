"""A LoRA adapter's folder as a model. It is merged into its base once, in Hugging Face's cache of assets."""

import hashlib
import json
import logging
import re
import shutil
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock
from huggingface_hub import cached_assets_path
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.utils import cached_file

from lit_rlhf.errors import UsageError
from lit_rlhf.host import ModelSource

ADAPTER_CONFIG = "adapter_config.json"

log = logging.getLogger("lit_rlhf")


def optional_file(source: ModelSource, name: str) -> Path | None:
    if Path(source.name).is_dir():
        return file if (file := Path(source.name, name)).is_file() else None
    return _hub_file(source.name, name)


def base_of(source: ModelSource) -> ModelSource:
    """The model whose architecture it has: itself, unless it is an adapter."""
    if _has_whole_weights(source) or not (file := optional_file(source, ADAPTER_CONFIG)):
        return source
    base = replace(source, name=str(json.loads(file.read_bytes()).get("base_model_name_or_path")))
    if not optional_file(base, "config.json"):
        raise UsageError(
            f"it is a LoRA adapter for {base.name}, which cannot be found. "
            f"Mend base_model_name_or_path in its {ADAPTER_CONFIG}."
        )
    return base


def _has_whole_weights(source: ModelSource) -> bool:
    if not (folder := Path(source.name)).is_dir():
        return optional_file(source, "config.json") is not None
    return any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))


def holder_of(source: ModelSource, name: str) -> ModelSource:
    """An adapter may bring a file of its own, such as a tokenizer with a chat template."""
    base = base_of(source)
    return source if base == source or optional_file(source, name) else base


def merged(source: ModelSource) -> ModelSource:
    """Where its whole weights are. One process merges them, while the others wait."""
    if (base := base_of(source)) == source:
        return source
    from peft.utils import load_peft_weights

    tensors, digest = load_peft_weights(source.name, device="cpu"), hashlib.sha256(_stamp(source, base))
    for name in sorted(tensors):
        digest.update(tensors[name].float().numpy().tobytes())
    folder = cached_assets_path("lit-rlhf", subfolder="merged") / digest.hexdigest()[:16]
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            log.info("Merging the adapter %s into %s, in %s.", source.name, base.name, folder)
            shutil.rmtree(draft := folder.with_suffix(".partial"), ignore_errors=True)
            _merge(source, base, set(tensors), draft)
            draft.rename(folder)
    return replace(source, name=str(folder))


def _stamp(source: ModelSource, base: ModelSource) -> bytes:
    """The adapter's settings, and which files its base has now."""
    adapter, config = optional_file(source, ADAPTER_CONFIG), optional_file(base, "config.json")
    assert adapter and config
    weights = [file for file in sorted(config.parent.iterdir()) if file.suffix in (".safetensors", ".bin")]
    times = [(file.name, file.stat().st_mtime_ns) for file in weights] if Path(base.name).is_dir() else []
    return adapter.read_bytes() + ascii([str(config.absolute()), times]).encode()


def _merge(source: ModelSource, base: ModelSource, names: set[str], folder: Path) -> None:
    from peft import PeftModel, get_peft_model_state_dict

    config = type(AutoConfig.from_pretrained(base.name, trust_remote_code=base.trust_remote_code))
    has_no_text_half = config in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and config not in MODEL_FOR_CAUSAL_LM_MAPPING
    is_whole = has_no_text_half or any(".language_model." in name for name in names)
    kind = AutoModelForImageTextToText if is_whole else AutoModelForCausalLM
    with torch.random.fork_rng(devices=[]):  # a run must not depend on whether the merge was there already
        model = kind.from_pretrained(base.name, dtype=torch.float32, trust_remote_code=base.trust_remote_code)
        adapted = PeftModel.from_pretrained(model, source.name, torch_device="cpu")
    if unused := names - get_peft_model_state_dict(adapted, save_embedding_layers=True).keys():
        raise UsageError(f"it is a LoRA adapter whose {min(unused)} fits no layer of {base.name}.")
    ends = [name for name in sorted(names) if re.search(r"\.(lm_head|embed_tokens|wte)\.", name)]
    if ends and model.all_tied_weights_keys:
        raise UsageError(
            f"it is a LoRA adapter that changes {ends[0]}, but {base.name} ties its head to its embedding, so a merge "
            "would change both. Untie them, merge it yourself, and give that folder."
        )
    adapted.merge_and_unload().save_pretrained(folder)


@cache
def _hub_file(model: str, name: str) -> Path | None:
    with suppress(OSError, ValueError):
        return Path(cached_file(model, name) or "")
    return None
