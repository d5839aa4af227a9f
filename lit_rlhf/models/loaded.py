"""A model that the user has loaded already.

It is written once to Hugging Face's cache of assets, since shards, engines, the reference and a resume all begin from
files. After training it gets the new weights.
"""

import copy
import hashlib
import logging
import shutil
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from filelock import FileLock
from huggingface_hub import cached_assets_path
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    PreTrainedModel,
)

from lit_rlhf.errors import UsageError
from lit_rlhf.host import ModelSource
from lit_rlhf.models.loading import load_tokenizer, takes_images
from lit_rlhf.models.processor import Processor
from lit_rlhf.models.weights import ModelWeights

log = logging.getLogger("lit_rlhf")


@dataclass(frozen=True)
class LoadedModel:
    model: Any

    def __post_init__(self) -> None:
        kind, config = type(self.model), getattr(self.model, "config", None)
        if hasattr(self.model, "peft_config"):
            raise UsageError("The policy has adapters. Give their saved folder, or the plain model with lora_rank.")
        mappings = (
            MODEL_FOR_CAUSAL_LM_MAPPING,
            MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
            MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
        )
        is_usual = any(mapping.get(type(config), None) is kind for mapping in mappings)
        if not (isinstance(self.model, PreTrainedModel) and (is_usual or self.model.is_remote_code())):
            raise UsageError(
                f"The policy is a {kind.__name__}. It must be a name, a folder, or a model of a class that "
                "AutoModelForCausalLM or AutoModelForImageTextToText loads."
            )
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise UsageError("Every weight of the policy is frozen. Call its requires_grad_() first.")

    def stored(self, tokenizer: Any, trust_remote_code: bool) -> ModelSource:
        """Equal models share a folder. One process writes it, while the others wait."""
        if tokenizer is None and not self.model.name_or_path:
            raise UsageError("The policy was not loaded from a folder, so give its tokenizer too: tokenizer=...")
        origin, processor = ModelSource(self.model.name_or_path, trust_remote_code), None
        if hasattr(tokenizer, "image_processor"):
            tokenizer, processor = copy.deepcopy(tokenizer.tokenizer), tokenizer
            tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
        elif takes_images(self.model.config) and origin.name:
            with suppress(UsageError):  # a run on text needs none
                processor = Processor(origin).hf_processor
        tokenizer = tokenizer or load_tokenizer(origin)
        folder = cached_assets_path("lit-rlhf", subfolder="loaded") / self._digest(tokenizer, processor)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                log.info("Keeping the policy's starting weights in %s.", folder)
                shutil.rmtree(draft := folder.with_suffix(".partial"), ignore_errors=True)
                self.model.save_pretrained(draft)
                for part in (processor, tokenizer) if processor else (tokenizer,):
                    part.save_pretrained(draft)
                draft.rename(folder)
        return ModelSource(str(folder), trust_remote_code)

    def freeze_alike(self, twin: PreTrainedModel) -> None:
        frozen = {name for name, parameter in self.model.named_parameters() if not parameter.requires_grad}
        for name, parameter in twin.named_parameters():
            if name in frozen:
                parameter.requires_grad_(False)

    @torch.no_grad()
    def take_weights(self, trained: PreTrainedModel) -> None:
        """Every rank must call it. A language model that a reward model began from stays as it is."""
        if type(trained) is type(self.model):
            own = self.model.state_dict()
            for name, tensor in ModelWeights(trained).live():
                own[name].copy_(tensor)

    def _digest(self, tokenizer: Any, processor: Any) -> str:
        config = self.model.config.to_dict() | dict.fromkeys(("architectures", "dtype", "_name_or_path"))
        words = sorted(tokenizer.get_vocab().items()), tokenizer.special_tokens_map, tokenizer.chat_template
        settings = type(self.model).__name__, sorted(config.items()), getattr(self.model, "generation_config", None)
        digest = hashlib.sha256(ascii([settings, words, *([processor.to_json_string()] if processor else [])]).encode())
        for tensor in self.model.state_dict().values():
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy())
        return digest.hexdigest()[:16]
