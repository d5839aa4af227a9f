"""A model's weights as engines and files take them: whole tensors, adapters merged, but never all at once."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from lit_rlhf.host import Adapter, LoraFactors, NamedWeights, Weights
from lit_rlhf.models.lora import adapted_layers, adapter_rank, factors, weight_change
from lit_rlhf.models.stage import Stage
from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.fsdp import distinct_state, whole

_LAYER = re.compile(r".*?\.\d+\.")


@dataclass(frozen=True)
class ModelWeights:
    model: PreTrainedModel
    merges: bool = True

    def live(self) -> NamedWeights:
        for name, gather in self._entries():
            yield name, gather()

    def saved(self) -> NamedWeights:
        # transformers renames and fuses some weights as it loads them, such as a layer's experts.
        for _, layer in groupby(self._entries(), key=lambda entry: layer_of(entry[0])):
            yield from revert_weight_conversion(self.model, {name: gather() for name, gather in layer}).items()

    def adapter(self) -> Adapter | None:
        if not (layers := adapted_layers(self.model)):
            return None
        # A weight that is only renamed comes back as the same object.
        blanks = {_plain(name): torch.empty(t.shape, device="meta") for name, t in self._base_state().items()}
        saved = revert_weight_conversion(self.model, dict(blanks))
        name_of = {id(blank): name.removesuffix(".weight") for name, blank in saved.items()}
        names = {layer: name_of.get(id(blanks.get(f"{layer}.weight"))) for layer in layers}
        return Adapter(max(map(adapter_rank, layers.values())), names)

    def base(self) -> "ModelWeights":
        return replace(self, merges=False)

    def lora_factors(self) -> LoraFactors:
        def gather(name: str, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
            return self._spread(down, name), self._spread(up, name)

        layers = adapted_layers(self.model).items()
        return {name: gather(f"{name}.base_layer.weight", *factors(layer)) for name, layer in layers}

    def _base_state(self) -> dict[str, Tensor]:
        """Under pipeline parallel, with blanks for the weights of the other stages."""
        stage = Stage.of(self.model)
        state = (stage.blanks if stage else {}) | distinct_state(self.model)
        return {name: tensor for name, tensor in state.items() if ".lora_" not in name}

    def _spread(self, tensor: Tensor, name: str) -> Tensor:
        stage = Stage.of(self.model)
        return stage.spread(tensor, name) if stage else tensor

    def _entries(self) -> Iterator[tuple[str, Callable[[], Tensor]]]:
        layers = adapted_layers(self.model) if self.merges else {}
        adapted, state = {f"{name}.base_layer.weight": layer for name, layer in layers.items()}, self._base_state()

        def gather(name: str) -> Tensor:
            weight = whole(state[name])
            return self._spread(weight + weight_change(adapted[name]) if name in adapted else weight, name)

        return ((_plain(name), partial(gather, name)) for name in state)


def cast(weights: Weights, dtype: torch.dtype) -> NamedWeights:
    # Matrices only: a reader may keep a small weight, such as a router's bias, in fp32.
    return ((name, t.to(dtype) if t.is_floating_point() and t.dim() > 1 else t) for name, t in weights.saved())


def read_on_rank_zero(stream: NamedWeights, read: Callable[[NamedWeights], None]) -> None:
    """The other ranks only help to gather."""

    def take_part() -> None:
        try:
            if ranks.rank() == 0:
                read(stream)
        finally:
            deque(stream, maxlen=0)  # also after a failure, or the other ranks would wait for ever

    ranks.gather(take_part)


def _plain(name: str) -> str:
    return name.replace(".base_layer.", ".")


def layer_of(name: str) -> str:
    match = _LAYER.match(name)
    return match[0] if match else name
