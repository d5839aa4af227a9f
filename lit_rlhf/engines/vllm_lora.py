"""LoRA adapters for a vLLM in the trainer's process."""

from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError

from lit_rlhf.engines.adapters import rank_or_layer_obstacle, target_modules, write_adapter
from lit_rlhf.errors import EngineError, first_line
from lit_rlhf.host import Adapter, LoraFactors, ModelSource
from lit_rlhf.models.experts import is_mixture
from lit_rlhf.models.loading import load_config

_MAX_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that vLLM can be started with
_NUMBERS = count(1)  # vLLM knows an adapter by its number, and would not read a known one again


def lora_obstacle(adapter: Adapter, source: ModelSource, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why vLLM cannot be started for this adapter, if it cannot."""
    from vllm import ModelRegistry
    from vllm.model_executor.models import supports_lora

    if device.type != "cpu" and dtype == torch.float32:
        return "its LoRA kernels take only half precision"
    config = load_config(source)
    if device.type == "cpu" and is_mixture(config):
        return "with LoRA it runs experts through Triton, which needs a GPU"
    for name in config.architectures or ():
        # vLLM runs any other architecture through transformers, with LoRA.
        if name in ModelRegistry.models and not supports_lora(ModelRegistry.models[name].load_model_cls()):
            return f"it has no LoRA for {name}"
    return rank_or_layer_obstacle(adapter, _MAX_RANKS[-1])


def lora_arguments(adapter: Adapter) -> dict[str, Any]:
    """For `vllm.LLM`. Without the targets it would also wrap the experts and the head, which limits the vocabulary."""
    max_rank = next(rank for rank in _MAX_RANKS if rank >= adapter.rank)
    return {"enable_lora": True, "max_lora_rank": max_rank, "lora_target_modules": target_modules(adapter)}


def running_obstacle(adapter: Adapter, llm: Any) -> str | None:
    """Its options, or an earlier run in this process, may have started it otherwise."""
    if (config := llm.llm_engine.vllm_config.lora_config) is None:
        return "it was started without enable_lora"
    return rank_or_layer_obstacle(adapter, config.max_lora_rank)


class LoadedAdapter:
    """One version of the adapter in a vLLM. Its folder lasts until `close`, as vLLM may read it again."""

    def __init__(self, llm: Any, adapter: Adapter, factors: LoraFactors, dtype: torch.dtype) -> None:
        from vllm.lora.request import LoRARequest

        try:
            self._folder = TemporaryDirectory(prefix="lit-rlhf-adapter-")
            write_adapter(adapter, factors, dtype, Path(self._folder.name))
        except (OSError, SafetensorError) as error:
            raise EngineError(f"Cannot write the adapter to a temporary folder: {first_line(error)}") from error
        number = next(_NUMBERS)
        self.request = LoRARequest(f"policy-{number}", number, self._folder.name)
        self.obstacle = self._add_to(llm)

    def close(self) -> None:
        self._folder.cleanup()

    def _add_to(self, llm: Any) -> str | None:
        from vllm.exceptions import VLLMClientError

        try:
            llm.llm_engine.add_lora(self.request)
        except (ValueError, VLLMClientError) as error:
            return f"it refused the adapter: {first_line(error):.200}"
        (ignored,) = llm.apply_model(self._ignored_layers)
        return f"it cannot adapt {min(ignored)}" if ignored else None

    def _ignored_layers(self, model: Any) -> set[str]:
        """vLLM passes over these without a word."""
        manager = model.lora_manager
        return set(manager.get_adapter(self.request.lora_int_id).loras) - set(manager.modules)
