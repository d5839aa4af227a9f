"""Decides whether a model may take packed rows, padded ones, or only one sequence at a time."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedConfig, PreTrainedModel

from lit_rlhf.errors import UsageError, first_line, warn
from lit_rlhf.models.attention import use_own_attention
from lit_rlhf.models.flash import flash_obstacle
from lit_rlhf.models.layout import Layout, Sequences, packed, padded
from lit_rlhf.models.loading import layer_configs, layer_types
from lit_rlhf.models.segments import Head, Segments
from lit_rlhf.parallel.dims import ParallelDims
from lit_rlhf.rollout import TokenIds

# Two trees of unequal depth: any leak between branches or trees, or a wrong position, shows.
PROBE = Sequences(prompts=((1, 2, 0), (1, 2, 0), (2, 1)), responses=((2, 1, 0), (0, 0, 1, 2), (1, 2, 2)), width=4)
# How many tokens a layer attends to at most. The probe is too short to meet these limits.
_SLIDING_WINDOW = "sliding_window"  # the one that layers may hand to their attention
_OTHER_WINDOWS = (
    "sliding_window_size",
    "window_size",
    "attention_window_size",
    "keep_window_size",
    "attention_chunk_size",
)
_PACKABLE_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}

# What a model computes where it predicts a response token. [N, size]
Outputs = Callable[[Layout], Tensor]


@dataclass(frozen=True)
class Packing:
    """Chooses each micro-batch's layout for one model."""

    longest: float  # the longest sequence that may be packed; 0 if none may
    takes_segments: bool = False  # or else it needs a mask, which grows with the square of the row
    takes_padding: bool = True  # or else each sequence needs a pass of its own
    rope_switch: float = math.inf  # LongRoPE gives a whole pass other frequencies once it is fed more tokens in a row
    flash_heads: frozenset[Head] = frozenset()  # those that flash attention was found to take

    @classmethod
    @torch.no_grad()
    def probe(cls, backbone: PreTrainedModel, whole_model: Outputs | None = None) -> "Packing":
        """Take the fastest layout in which the model computes what it does for each sequence alone.

        `whole_model` is for one whose backbone cannot be run apart, and which is therefore never packed.
        """
        config, device = backbone.config.get_text_config(), backbone.device
        outputs = whole_model or partial(hidden_states, backbone)
        expected = _one_by_one(outputs, device)
        if not agree(outputs(padded(PROBE, device)), expected):
            _require_causal(outputs, backbone)
            warn(f"Padding changes the output of {config.model_type}; using a slower pass for each sequence.")
            return cls(longest=0, takes_padding=False)

        unpacked = cls(longest=0, rope_switch=_rope_switch(config))
        if whole_model:
            return unpacked
        obstacle = obstacle_by_design(backbone)
        takes_segments = not obstacle and _adopt_own_attention(backbone, expected)
        if not (obstacle or takes_segments):
            obstacle = _obstacle_on_trial(backbone, expected, packed(PROBE, device, backbone.dtype, segments=None))
        if obstacle:
            warn(f"{backbone.config.model_type} cannot be packed ({obstacle}); using slower padded rows.")
            return unpacked
        # A packed row bypasses the model's own mask, so it must stay within any window that only that mask applies.
        longest = _shortest_window(config, _SLIDING_WINDOW, *_OTHER_WINDOWS)
        if takes_segments and longest < math.inf and _hands_its_window_on(backbone, expected):
            longest = _shortest_window(config, *_OTHER_WINDOWS)
        return replace(unpacked, longest=longest, takes_segments=takes_segments)

    def with_flash(self, config: PreTrainedConfig, device: torch.device, dtype: torch.dtype) -> "Packing":
        """Try flash attention on the device, with heads of this model's sizes."""
        if not self.takes_segments:
            return self
        layers = layer_configs(config.get_text_config())
        sizes = {getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads for layer in layers}
        obstacles = {size: flash_obstacle((dtype, size), device) for size in sizes}
        for size, obstacle in obstacles.items():
            if obstacle and device.type != "cpu" and dtype != torch.float32:  # elsewhere, none is to be expected
                warn(f"Flash attention fails for heads of size {size} ({obstacle}); using slower attention in blocks.")
        return replace(self, flash_heads=frozenset((dtype, size) for size in sizes if not obstacles[size]))

    def may_share_pass(self, length: int, other: int) -> bool:
        """For two sequences, of which the last token is not fed."""
        return self.takes_padding and (length - 1 > self.rope_switch) == (other - 1 > self.rope_switch)

    def lay_out(
        self,
        sequences: Sequences,
        model: PreTrainedModel,
        mesh: DeviceMesh | None = None,
        dims: ParallelDims | None = None,
    ) -> Layout:
        """`mesh` holds the ranks of sequence parallel. `dims` gives the device and the type in the model's place."""
        device, dtype = (model.device, model.dtype) if dims is None else (dims.device, dims.dtype)
        part, parts, group = (0, 1, None) if mesh is None else (mesh.get_local_rank(), mesh.size(), mesh.get_group())
        if self.longest and sequences.longest <= self.longest:
            segments = partial(Segments, flash_heads=self.flash_heads, group=group) if self.takes_segments else None
            return packed(sequences, device, dtype, segments, part, parts)
        if self.longest:
            warn(f"Sequences longer than the attention window of {self.longest} use slower padded rows.")
        return padded(sequences, device, part, parts)


def hidden_states(backbone: PreTrainedModel, layout: Layout) -> Tensor:
    """The last layer's output where it predicts a response token. [N, hidden]"""
    return layout.read(backbone(**layout.inputs, use_cache=False).last_hidden_state)


def agree(actual: Tensor, expected: Tensor, tolerance: float = 1e-4) -> bool:
    """Equal but for rounding, and finite."""
    return actual.shape == expected.shape and bool((actual - expected).norm() <= tolerance * expected.norm() < math.inf)


def _one_by_one(outputs: Outputs, device: torch.device) -> Tensor:
    return torch.cat([_alone(outputs, device, *pair) for pair in zip(PROBE.prompts, PROBE.responses, strict=True)])


def _alone(outputs: Outputs, device: torch.device, prompt: TokenIds, response: TokenIds | Tensor) -> Tensor:
    """From a plain pass over the whole sequence. A layout leaves the last token out, so it gets one more."""
    return outputs(padded(Sequences((prompt,), ((*response, 0),), len(response) + 1), device))[:-1]


def _require_causal(outputs: Outputs, backbone: PreTrainedModel) -> None:
    first, second = (_alone(outputs, backbone.device, (1, 2), response)[0] for response in ((0, 0), (1, 2)))
    if (first - second).norm() > 1e-3 * first.norm():
        raise UsageError(
            f"This {backbone.config.model_type} model looks ahead: its output at a token depends on later ones. "
            "The policy and the critic must be causal language models."
        )


def obstacle_by_design(backbone: PreTrainedModel) -> str | None:
    """What a trial could miss: a window or bias beyond its reach, or a leak that starts small and grows in training."""
    if not backbone.is_backend_compatible():
        return "it has attention code of its own"
    if getattr(backbone.config.get_text_config(), "attn_temperature_tuning", False):
        return "its attention is scaled by the place in the row"
    others = layer_types(backbone.config) - _PACKABLE_LAYERS
    return f"it has {min(others)} layers" if others else None


def _obstacle_on_trial(backbone: PreTrainedModel, expected: Tensor, layout: Layout) -> str | None:
    try:
        actual = hidden_states(backbone, layout)
    except Exception as error:
        return f"it rejects a packed row: {first_line(error)}"
    return None if agree(actual, expected) else "a packed row changes its output"


def _adopt_own_attention(backbone: PreTrainedModel, expected: Tensor) -> bool:
    """The model keeps it only if packed and padded rows both come out right."""
    kind, device = backbone.config._attn_implementation, backbone.device
    if not use_own_attention(backbone, ("sdpa", "eager")):
        return False
    layouts = packed(PROBE, device, backbone.dtype), padded(PROBE, device)
    if any(_obstacle_on_trial(backbone, expected, layout) for layout in layouts):
        backbone.set_attn_implementation(kind)
        return False
    return True


def _hands_its_window_on(backbone: PreTrainedModel, expected: Tensor) -> bool:
    """Whether segments get the window that the model's own mask has. It is narrowed, so that the probe meets it."""
    with _narrowed_window(backbone):
        narrow = _one_by_one(partial(hidden_states, backbone), backbone.device)
        layout = packed(PROBE, backbone.device, backbone.dtype)
        return not agree(narrow, expected) and not _obstacle_on_trial(backbone, narrow, layout)


@contextmanager
def _narrowed_window(backbone: PreTrainedModel) -> Iterator[None]:
    owners = [owner for part in backbone.modules() for owner in (part, getattr(part, "config", part))]
    windows = [(owner, window) for owner in owners if (window := vars(owner).get(_SLIDING_WINDOW))]
    try:
        for owner, _ in windows:
            setattr(owner, _SLIDING_WINDOW, 2)
        yield
    finally:
        for owner, window in windows:
            setattr(owner, _SLIDING_WINDOW, window)


def _shortest_window(config: PreTrainedConfig, *options: str) -> float:
    windows = (getattr(layer, option, None) for layer in layer_configs(config) for option in options)
    return min((window for window in windows if isinstance(window, int) and window > 0), default=math.inf)


def _rope_switch(config: PreTrainedConfig) -> float:
    rope = getattr(layer_configs(config)[0], "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf
