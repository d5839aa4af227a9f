"""A transformer with a value head."""

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedModel

from lit_rlhf.host import ModelSource
from lit_rlhf.models.layout import Sequences
from lit_rlhf.models.loading import (
    backbone_of,
    explained,
    find_file,
    load_config,
    load_model,
)
from lit_rlhf.models.lora import Lora
from lit_rlhf.models.network import Network
from lit_rlhf.models.packing import Packing, hidden_states
from lit_rlhf.parallel.dims import ONE_PROCESS, ParallelDims
from lit_rlhf.parallel.fsdp import whole

# An exported critic is a bare transformer, whose config has this key, and the head in this file.
EXPORTED_KEY, HEAD_FILE = "has_value_head", "value_head.safetensors"


class Critic(Network):
    """Predicts the return before each response token. It starts at 0, or from a critic's or reward model's head."""

    def __init__(self, source: ModelSource, dims: ParallelDims = ONE_PROCESS, lora: Lora | None = None) -> None:
        super().__init__(source)
        self.backbone, head = _load(source, dims)
        self.head = nn.Linear(head["weight"].shape[1], 1, device="meta")
        self.head.load_state_dict({"bias": head["weight"].new_zeros(1)} | head, assign=True)
        with self._inspecting(lora):
            self.packing = Packing.probe(self.backbone)

    @property
    def transformer(self) -> PreTrainedModel:
        return self.backbone

    def forward(self, sequences: Sequences) -> Tensor:
        """[B, T]"""
        layout = self._lay_out(sequences)
        if (blank := self._hand_on(layout, sequences)) is not None:
            return blank
        with self._computing(sequences):
            states = hidden_states(self.backbone, layout)
        values = linear(states.float(), self.head.weight.float(), self.head.bias.float())[:, 0]
        return self._by_response(values, layout, sequences)


def _load(source: ModelSource, dims: ParallelDims) -> tuple[PreTrainedModel, dict[str, Tensor]]:
    """The backbone, and the weights that the head starts with."""
    config = load_config(source)
    if getattr(config, EXPORTED_KEY, False):
        with explained(source):
            head = load_file(find_file(source, HEAD_FILE))
        return load_model(AutoModel, source, dims), {name: tensor.float() for name, tensor in head.items()}

    is_scorer = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
    model = load_model(AutoModelForSequenceClassification if is_scorer else AutoModelForCausalLM, source, dims)
    output = getattr(model, "score", None) if is_scorer else model.get_output_embeddings()
    if is_scorer and isinstance(output, nn.Linear) and output.out_features == 1:
        return backbone_of(model), {name: whole(tensor).clone() for name, tensor in output.state_dict().items()}
    width = getattr(output, "in_features", config.get_text_config().hidden_size)
    return backbone_of(model), {"weight": torch.zeros(1, width)}
