"""The tensors of a source that training never loads, such as a vision tower or a head for speculative decoding.

A result gets them back, and its source's names and class, so that whatever loaded the source loads it.
"""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from lit_rlhf.host import NamedWeights
from lit_rlhf.models.weights import layer_of


class UnloadedTensors:
    """Tensors are matched by layer, since transformers fuses and splits those within one."""

    def __init__(self, source: str | None) -> None:
        self.files: dict[str, Path] = {}  # by tensor
        self.is_matched = False  # whether `completed` found every layer in the source
        with suppress(OSError, ValueError):  # it is gone, or has no safetensors
            if source is not None:
                self.folder = Path(cached_file(source, "config.json", local_files_only=True) or "").parent
                self.files = _tensor_files(self.folder)
        self._layers = set(map(layer_of, self.files))

    def completed(self, stream: NamedWeights, tied: Collection[str], dtype: torch.dtype) -> NamedWeights:
        """`tied` are names that the stream leaves out. The source's copy of one would be stale."""
        seen = set()
        for name, tensor in stream:
            seen.add(layer_of(self._their_name(name)))
            yield self._their_name(name), tensor
        self.is_matched = seen <= self._layers
        seen |= {layer_of(self._their_name(name)) for name in tied}
        for name, file in self.files.items():
            if self.is_matched and layer_of(name) not in seen:
                with safe_open(file, "pt") as tensors:
                    tensor = tensors.get_tensor(name)
                yield name, tensor.to(dtype) if tensor.is_floating_point() and tensor.dim() > 1 else tensor

    def _their_name(self, name: str) -> str:
        """A multimodal model keeps its text half under one of two prefixes."""
        names = name, f"language_model.{name}", name.replace("model.", "model.language_model.", 1)
        return next((each for each in names if layer_of(each) in self._layers), name)


def _tensor_files(folder: Path) -> dict[str, Path]:
    if (index := folder / SAFE_WEIGHTS_INDEX_NAME).exists():
        files = {name: folder / file for name, file in json.loads(index.read_bytes())["weight_map"].items()}
        return files if all(map(Path.exists, set(files.values()))) else {}
    with safe_open(folder / SAFE_WEIGHTS_NAME, "pt") as tensors:
        return dict.fromkeys(tensors.keys(), folder / SAFE_WEIGHTS_NAME)
