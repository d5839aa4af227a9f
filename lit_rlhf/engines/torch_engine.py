"""Sampling in plain torch, inside the trainer's process."""

import inspect
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import (
    AutoModelForCausalLM,
    Cache,
    DynamicCache,
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedModel,
)
from transformers.initialization import no_init_weights

from lit_rlhf.engines.adapters import attach_adapter
from lit_rlhf.engines.base import Completion, Engine, Request, Sampling
from lit_rlhf.engines.kv_cache import KVCache
from lit_rlhf.engines.token_sampler import TokenSampler
from lit_rlhf.errors import require_choice, require_positive, warn
from lit_rlhf.host import ModelSource, Weights
from lit_rlhf.images import images_of
from lit_rlhf.models.attention import use_own_attention
from lit_rlhf.models.layout import Span
from lit_rlhf.models.loading import backbone_of, fuse_activations, load_config, load_tokenizer, model_class
from lit_rlhf.models.norms import shorten_norms
from lit_rlhf.models.onednn import laid_out_for_decoding
from lit_rlhf.models.vision import PLAIN, Vision
from lit_rlhf.parallel.dims import active_dims
from lit_rlhf.parallel.transfer import indices
from lit_rlhf.rollout import TokenIds

PREFILL_TOKENS, PREFILL_TOKENS_ON_CPU = 8192, 512  # in one pass; enough to keep the device busy


class TorchEngine(Engine):
    """Samples with a KV cache and needs no server.

    In one process it shares the actor's memory. Under FSDP2 or `max_staleness`, each rank holds a whole copy.

    Args:
        batch_responses: Responses decoded together on a rank, which sets the KV cache: 256, or 48 on a CPU.
        dtype: `float32` or `bfloat16`, which takes a copy also in one process. `auto` is the trainer's precision.
    """

    model: PreTrainedModel

    def __init__(self, *, batch_responses: int | None = None, dtype: str = "auto") -> None:
        require_positive(batch_responses=batch_responses)
        require_choice("dtype", dtype, ("auto", "float32", "bfloat16"))
        self.batch_responses, self.dtype_name = batch_responses, dtype

    def batch_size(self, on_cpu: bool) -> int:
        """A CPU gains no speed from more, and this many fit in the room that training takes anyway."""
        return self.batch_responses or (48 if on_cpu else 256)

    def dtype_beside(self, trainers: torch.dtype) -> torch.dtype:
        return trainers if self.dtype_name == "auto" else getattr(torch, self.dtype_name)

    def start(self, source: ModelSource, device: torch.device, longest: int) -> None:
        self.device, self.tokenizer = device, load_tokenizer(source)
        self.dtype = self.dtype_beside(active_dims().dtype)
        # The weights are never touched, and so take no memory, before `load_weights` replaces them.
        with no_init_weights(), isolate_rng():
            kind = model_class(AutoModelForCausalLM, source, config := load_config(source))
            self.model = kind.from_config(config, dtype=self.dtype, trust_remote_code=source.trust_remote_code)
        # Among ranks, who encodes an image first is a matter of chance, and rounding must not depend on that.
        user = "engine" if active_dims().is_sharded else ""
        self._vision = source.processor and Vision(backbone_of(self.model), source, user)
        self.model.tie_weights()
        self._adapter_hooks: list[RemovableHandle] = []
        use_own_attention(self.model)
        fuse_activations(self.model)
        if device.type == "cpu":
            shorten_norms(self.model)
        self.model.eval().requires_grad_(False)
        # The model's own defaults, such as a repetition penalty, would bend the distribution.
        self.model.generation_config = GenerationConfig()

        arguments = inspect.signature(self.model.forward).parameters
        self._cache_name = "cache" if "cache" in arguments else "past_key_values"  # by transformers' version
        takes_cache = {self._cache_name, "position_ids"} <= arguments.keys()
        self._batches_prompts = takes_cache and not getattr(self.model, "_is_stateful", False)
        self._writes_in_place = self._batches_prompts and KVCache.suits(self.model.config)
        self._last_logits_only = {"logits_to_keep": 1} if "logits_to_keep" in arguments else {}
        if not self._batches_prompts:
            warn(f"{self.model.config.model_type} has no standard KV cache; sampling one prompt at a time.")
        self._batches_prompts &= not (self._vision and self._vision.path == PLAIN)

    def load_weights(self, weights: Weights) -> None:
        if self.policy_adapter and self.dtype != torch.float32:  # in which a merge is faster, and loses nothing
            for hook in self._adapter_hooks:
                hook.remove()
            self._adapter_hooks = attach_adapter(self.model, weights.lora_factors(), self.device, self.dtype)
            weights = weights.base()
        own, filled = self.model.state_dict(keep_vars=True), set()
        for name, tensor in weights.live():
            if id(own[name]) in filled:  # tied in the config, but not in the policy's checkpoint
                owner, _, leaf = name.rpartition(".")
                own[name] = nn.Parameter(tensor, requires_grad=False)
                setattr(self.model.get_submodule(owner), leaf, own[name])
            dtype = self.dtype if isinstance(own[name], nn.Parameter) else None
            own[name].data = tensor.to(self.device, dtype, copy=self.runs_ahead)
            filled.add(id(own[name]))
        self.model.to(self.device)  # buffers, such as rotary frequencies

    @torch.inference_mode()
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        if not requests:
            return []
        decode = self._decode if self._batches_prompts else self._decode_by_prompt
        # Equal prompts come together, and neighbours need little padding.
        order = sorted(range(len(requests)), key=lambda at: _sorting_key(requests[at].prompt))
        completions: dict[int, Completion] = {}
        size = self.batch_size(on_cpu=self.device.type == "cpu")
        with laid_out_for_decoding(self.model, min(len(requests), size)):
            for start in range(0, len(order), size):
                batch = order[start : start + size]
                completions |= zip(batch, decode([requests[at] for at in batch], sampling), strict=True)
        return [completions[at] for at in range(len(requests))]

    def close(self) -> None:
        vars(self).pop("model", None)
        self._vision = None

    def _decode(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """A token at a time, dropping rows as they finish."""
        prompts = [request.prompt for request in requests]
        (logits, cache, last), (_, mask) = self._prefill(prompts, sampling.max_new_tokens), self._padded(prompts)
        sampler = TokenSampler(requests, sampling, self.device, self.tokenizer.decode)
        active = torch.arange(len(requests), device=self.device)
        while True:
            tokens = sampler.draw(logits, active)
            keep = _closing_gaps(sampler.stopped_at[active] == 0)
            if sampler.step == sampling.max_new_tokens or len(keep) == 0:
                return sampler.completions()
            if len(keep) < len(active):
                cache.reorder_cache(keep)
                active, tokens, mask, last = active[keep], tokens[keep], mask[keep], last[keep]
            mask, last = nn.functional.pad(mask, (0, 1), value=1), last + 1
            inputs = {"input_ids": tokens[:, None], "attention_mask": mask, "position_ids": last[:, None]}
            logits, cache = self._next_logits(inputs, cache)

    def _prefill(self, prompts: Sequence[TokenIds], new_tokens: int) -> tuple[Tensor, Cache, Tensor]:
        """Compute each distinct one once. They come in order of length. Also gives each one's last position."""
        if not self._writes_in_place:
            logits, cache, last, rows = self._read(prompts, None)
            cache.reorder_cache(rows)
            return logits[rows], cache, last[rows]
        cache, parts, lasts = KVCache(len(prompts), len(prompts[-1]), new_tokens), [], []
        for some in _within(prompts, PREFILL_TOKENS_ON_CPU if self.device.type == "cpu" else PREFILL_TOKENS):
            logits, read, last, rows = self._read(some, DynamicCache())
            cache.add(read, rows)
            parts.append(logits[rows])
            lasts.append(last[rows])
        return torch.cat(parts), cache, torch.cat(lasts)

    def _read(self, prompts: Sequence[TokenIds], cache: Cache | None) -> tuple[Tensor, Cache, Tensor, Tensor]:
        """The distinct prompts' last logits, cache and last positions, and the row there of each of `prompts`."""
        row_of = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
        inputs = self._inputs(list(row_of))
        last = inputs["position_ids"].reshape(-1, *inputs["input_ids"].shape).amax(dim=(0, 2))  # M-RoPE has three
        return *self._next_logits(inputs, cache), last, self._tensor([row_of[prompt] for prompt in prompts])

    def _inputs(self, prompts: Sequence[TokenIds]) -> dict[str, Any]:
        ids, mask = self._padded(prompts)
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(-1) - 1).clamp(min=0)}
        if self._vision is None:
            return inputs
        ends = range(ids.shape[1], ids.numel() + 1, ids.shape[1])
        spans = [Span(prompt, end - len(prompt), end) for prompt, end in zip(prompts, ends, strict=True)]
        return inputs | self._vision.inputs(inputs, spans, self.dtype)

    def _padded(self, prompts: Sequence[TokenIds]) -> tuple[Tensor, Tensor]:
        """Ids and their mask."""
        width = max(map(len, prompts))
        ids = self._tensor([(0,) * (width - len(prompt)) + tuple(prompt) for prompt in prompts])
        return ids, self._tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])

    def _next_logits(self, inputs: dict[str, Any], cache: Cache | None) -> tuple[Tensor, Cache]:
        output = self.model(**inputs, use_cache=True, **{self._cache_name: cache}, **self._last_logits_only)
        return output.logits[:, -1], getattr(output, self._cache_name)

    def _decode_by_prompt(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        groups = groupby(requests, key=lambda request: request.prompt)
        return [done for _, group in groups for done in self._generate_unpadded(list(group), sampling)]

    def _generate_unpadded(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """Let transformers run the model's own cache, and make it take the tokens that we draw."""
        sampler = TokenSampler(requests, sampling, self.device, self.tokenizer.decode)
        rows = torch.arange(len(requests), device=self.device)

        def force_draw(_: Tensor, logits: Tensor) -> Tensor:
            return torch.full_like(logits, -torch.inf).scatter_(-1, sampler.draw(logits, rows)[:, None], 0.0)

        inputs = self._inputs([request.prompt for request in requests])
        if inputs["position_ids"].dim() == 2:  # a model without a standard cache may take none
            del inputs["position_ids"]
        self.model.generate(
            **inputs,
            logits_processor=LogitsProcessorList([force_draw]),
            max_new_tokens=sampling.max_new_tokens,
            eos_token_id=sorted(sampling.stop_ids) or None,
            pad_token_id=0,
            do_sample=False,
        )
        return sampler.completions()

    def _tensor(self, values: Sequence[object]) -> Tensor:
        return indices(values, self.device)


def _sorting_key(prompt: TokenIds) -> tuple[Any, ...]:
    return len(prompt), tuple(prompt), images_of(prompt)


def _within(prompts: Sequence[TokenIds], tokens: int) -> Iterator[list[TokenIds]]:
    """Runs of prompts, sorted by length, whose distinct ones hold about so many tokens with their padding."""
    run: list[TokenIds] = []
    for prompt, equals in groupby(prompts):
        if run and (len(set(run)) + 1) * len(prompt) > tokens:
            yield run
            run = []
        run += equals
    yield run


def _closing_gaps(goes_on: Tensor) -> Tensor:
    """The rows that go on. The last of them take the places of those that ended, and the others stay put."""
    rows = goes_on.nonzero()[:, 0]
    keep = torch.arange(len(rows), device=rows.device)
    return keep.masked_scatter(~goes_on[: len(rows)], rows[rows >= len(rows)])
