"""The arithmetic of a forward pass, from a model's shapes."""

from dataclasses import dataclass
from itertools import groupby
from statistics import fmean
from typing import Self

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from lit_rlhf.models.experts import experts_for_a_token
from lit_rlhf.models.layout import Sequences
from lit_rlhf.models.loading import backbone_of, layer_configs, takes_images


@dataclass(frozen=True)
class Flops:
    by_token: float
    by_pair: float  # of a token and one that it attends to
    by_logits: float  # of one token

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        config, head = model.config.get_text_config(), model.get_output_embeddings()
        text = backbone_of(model).get_decoder() if takes_images(model.config) else backbone_of(model)
        parts = [part for part in text.modules() if not isinstance(part, nn.Embedding)]
        matrices = [weight for part in parts for weight in part.parameters(recurse=False) if weight.dim() > 1]
        visited = experts_for_a_token(config)  # experts are stacked in one tensor
        numbers = sum(w[0].numel() * visited if w.dim() == 3 and visited else w.numel() for w in matrices)
        width = fmean(map(_attention_width, layer_configs(config)))
        layers = getattr(config, "num_hidden_layers", 0)
        return cls(2 * numbers, 4 * layers * width, 0 if head is None else 2 * head.weight.numel())

    def of_prompt(self, prompt: int) -> float:
        return prompt * (self.by_token + self.by_pair * prompt / 2)

    def of_response(self, prompt: int, response: int) -> float:
        """Of these lengths, where the prompt has been computed."""
        return response * (self.by_token + self.by_logits + self.by_pair * (prompt + response / 2))

    def __call__(self, sequences: Sequences) -> float:
        """With each prompt computed once, and no padding."""
        pairs = zip(sequences.prompts, sequences.responses, strict=True)
        responses = sum(self.of_response(len(prompt), len(response)) for prompt, response in pairs)
        return responses + sum(self.of_prompt(len(prompt)) for prompt, _ in groupby(sequences.prompts))


def _attention_width(config: PreTrainedConfig) -> int:
    heads = getattr(config, "num_attention_heads", 0)
    return heads and heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
