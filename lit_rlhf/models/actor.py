"""A causal language model as a policy: the actor, and the reference too."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

from lit_rlhf.errors import UsageError, warn
from lit_rlhf.host import ModelSource
from lit_rlhf.models.head import LazyLogits, TokenStats, token_stats
from lit_rlhf.models.layout import Layout, Sequences, padded
from lit_rlhf.models.loading import backbone_of, load_model
from lit_rlhf.models.lora import Lora, adapters_off
from lit_rlhf.models.matmul import exact_products
from lit_rlhf.models.network import Network
from lit_rlhf.models.packing import PROBE, Packing, agree, hidden_states
from lit_rlhf.models.sampling_mask import SamplingMask
from lit_rlhf.parallel.dims import ONE_PROCESS, ParallelDims
from lit_rlhf.truncation import TopKTopP


class Actor(Network):
    """Scores response tokens. All work is inside `forward`, where FSDP2 has gathered the head."""

    def __init__(
        self, source: ModelSource, chunk_tokens: int = 256, dims: ParallelDims = ONE_PROCESS, lora: Lora | None = None
    ) -> None:
        super().__init__(source)
        self.chunk_tokens = chunk_tokens
        self.lm = load_model(AutoModelForCausalLM, source, dims)
        with self._inspecting(lora):
            self.head_is_separable = self._probe_head()
            self.packing = Packing.probe(self.backbone, None if self.head_is_separable else self._all_logprobs)
            self._unsplit_logprobs = self._logprobs_of_probe() if dims.splits_models else None

    @property
    def transformer(self) -> PreTrainedModel:
        return self.lm

    @property
    def backbone(self) -> PreTrainedModel:
        return backbone_of(self.lm)

    def forward(
        self,
        sequences: Sequences,
        temperature: float = 1.0,
        reference: LazyLogits | None = None,
        truncation: TopKTopP | None = None,
        lend_logits: bool = False,
    ) -> Any:
        """`TokenStats` of [B, T]; or, for a reference that lends them to an exact KL, its `LazyLogits`."""
        layout = self._lay_out(sequences)
        if (blank := self._hand_on(layout, sequences)) is not None:
            return TokenStats(*[blank] * len(TokenStats._fields))
        with self._computing(sequences):
            logits = self._factored_logits(layout) if self.head_is_separable else self._full_logits(layout)
        logits = replace(logits, temperature=temperature)
        if self.dims.dtype != torch.float32:
            logits = logits.to(self.dims.dtype)
        if lend_logits:
            # FSDP2 frees the gathered head when this pass ends.
            weight, bias = (None if part is None else part.clone() for part in (logits.weight, logits.bias))
            return replace(logits, weight=weight, bias=bias)
        targets = layout.select(sequences.targets(layout.read_at.device))
        mask = SamplingMask(truncation, targets, sequences.kept_in(layout)) if truncation else None
        stats = token_stats(logits, targets, self.chunk_tokens, reference, mask)
        return TokenStats(*(self._by_response(stat, layout, sequences) for stat in stats))

    def place(self, dims: ParallelDims) -> None:
        super().place(dims)
        # A plan or an attention of a new kind could go wrong without an error.
        tolerance = 1e-4 if dims.dtype == torch.float32 else 0.1
        unsplit = self._unsplit_logprobs
        if unsplit is not None and not agree(self._logprobs_of_probe(), unsplit, tolerance):
            raise UsageError(
                f"Split over ranks, {self.source.name} gives other log-probs than whole. "
                "Set the strategy's tensor_, sequence_, pipeline_ and expert_parallel_size to 1."
            )

    def _factored_logits(self, layout: Layout) -> LazyLogits:
        head, config = self.lm.get_output_embeddings(), self.lm.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        cap = getattr(config, "final_logit_softcapping", None) or getattr(config, "logits_soft_cap", None)
        return LazyLogits(hidden_states(self.backbone, layout), head.weight, head.bias, scale, cap)

    def _full_logits(self, layout: Layout) -> LazyLogits:
        return LazyLogits(layout.read(self.lm(**layout.inputs, use_cache=False).logits))

    def _all_logprobs(self, layout: Layout) -> Tensor:
        """With a floor, or tokens that the model forbids would drown all others in a comparison."""
        return self._full_logits(layout)[:].log_softmax(-1).clamp(min=-100)

    @torch.no_grad()
    @exact_products()
    def _logprobs_of_probe(self) -> Tensor:
        return self._read_once(lambda sequences: self(sequences).logprobs, PROBE)

    @torch.no_grad()
    def _probe_head(self) -> bool:
        """Whether the backbone and one matrix give the model's own logits."""
        layout = padded(PROBE, self.lm.device)
        try:
            factored = self._factored_logits(layout)
            # Amplified, the logits also meet a cap or a clamp that small ones would pass.
            separable = all(self._head_agrees(layout, factored, gain) for gain in (1.0, 100.0))
        except (AttributeError, RuntimeError, TypeError):
            separable = False
        if not separable:
            warn(
                f"{self.lm.config.model_type} has an output head of its own; "
                "using padded rows and whole logits, which take more time and memory."
            )
        return separable

    def _head_agrees(self, layout: Layout, factored: LazyLogits, gain: float) -> bool:
        with self.lm.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0] * gain):
            expected = self._full_logits(layout)[:]
        return agree(replace(factored, states=factored.states * gain)[:], expected)


@dataclass(frozen=True)
class Unadapted:
    """The reference of a LoRA run: the actor with its adapters off."""

    actor: Actor

    @property
    def packing(self) -> Packing:
        return self.actor.packing

    def __call__(self, sequences: Sequences, *args: Any, **kwargs: Any) -> Any:
        with adapters_off(self.actor):  # it chooses its own experts, as a separate reference does
            return self.actor(replace(sequences, routing=None), *args, **kwargs)


Policy = Actor | Unadapted
