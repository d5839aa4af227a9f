"""Where a transformer is cut into the stages of a pipeline, and how a stage runs alone in the model's own code."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_rlhf.errors import UsageError, first_line
from lit_rlhf.models.layout import Layout, padded
from lit_rlhf.models.loading import backbone_of
from lit_rlhf.models.packing import PROBE, agree, hidden_states
from lit_rlhf.models.sizes import ModelSize


class StagePartition:
    """The first stage also has what comes before the layers, and the last one what comes after."""

    def __init__(self, root: nn.Module, model: PreTrainedModel, stages: int) -> None:
        """`root` is `model`, or holds it and a head. They may be on the meta device."""
        self.backbone, self.stages, self.size = backbone_of(model), stages, ModelSize.of_model(model)
        stacks = [part for part in self.backbone.modules() if isinstance(part, nn.ModuleList)]
        if not (stacks := [stack for stack in stacks if len(stack) == self.size.layers]):
            self._refuse("its layers do not lie in one list")
        self.layers = max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()))
        if len(self.layers) < stages:
            kind = model.config.model_type
            raise UsageError(
                f"pipeline_parallel_size {stages} is more than this {kind} has layers, {len(self.layers)}."
            )

        by_layer = [stage for stage, count in enumerate(self.size.layers_by_stage(stages)) for _ in range(count)]
        inner = [(part, stage) for layer, stage in zip(self.layers, by_layer, strict=True) for part in layer.modules()]
        self._outer = dict(self._outer_stages(root))
        self._require_separate([*inner, *self._outer.items()], model.get_output_embeddings())
        uses = Counter(part for part, _ in set(inner))
        # A module that is missing here has no weights, and runs on any stage.
        self.stage_of = {part: stage for part, stage in inner if uses[part] == 1} | self._outer
        self.trailing_shape: tuple[int, ...] = ()  # of the states between layers, after [rows, L]
        self._tuple_sizes: dict[nn.Module, int] = {}  # of the layers that return more than their states

    @torch.no_grad()
    def probe(self) -> None:
        """Refuse a model whose stages, one after the other, do not compute what it does whole."""
        layout, states = padded(PROBE, self.backbone.device), None
        try:
            with ExitStack() as hooks:
                for layer in self.layers:
                    hooks.enter_context(layer.register_forward_hook(self._note_output))
                expected = hidden_states(self.backbone, layout)
            for stage in range(self.stages - 1):
                with self.running(stage, states):
                    states = self.run_to_boundary(layout).view(*layout.inputs["input_ids"].shape, *self.trailing_shape)
            with self.running(self.stages - 1, states):
                actual = hidden_states(self.backbone, layout)
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            self._refuse(f"a stage cannot run alone: {first_line(error)}")
        if not agree(actual, expected):
            self._refuse("more than the hidden states passes between its layers")

    @contextmanager
    def running(self, stage: int, incoming: Tensor | None) -> Iterator[None]:
        """Inside, the layers of earlier stages give `incoming`, and the next stage's first one ends the pass."""
        with ExitStack() as stack:
            for layer in (layer for layer in self.layers if self.stage_of[layer] != stage):
                forward = partial(self._skip, layer, incoming) if self.stage_of[layer] < stage else _stop
                stack.enter_context(shadowed(layer, forward=forward, gradient_checkpointing=False))
            for part, owner in self._outer.items():
                if owner != stage and not list(part.children()):
                    forward = partial(_stand_in, part, incoming) if owner < stage else partial(_too_early, part)
                    stack.enter_context(shadowed(part, forward=forward))
            yield

    def run_to_boundary(self, layout: Layout) -> Tensor:
        """The states that a stage hands on, while it is `running`."""
        try:
            hidden_states(self.backbone, layout)
        except _BoundaryReached as cut:
            return cut.args[0]
        raise RuntimeError("The model never called the next stage's first layer.")

    def _outer_stages(self, root: nn.Module) -> Iterator[tuple[nn.Module, int]]:
        """A model names its parts in the order in which they run, but for OPT's final norm."""
        inner, is_after = set(self.layers.modules()), False
        for name, part in root.named_modules():
            is_after |= part is self.layers
            if part not in inner and list(part.parameters(recurse=False)):
                if is_after and isinstance(part, nn.Embedding):
                    self._refuse("its layers have embeddings of their own")
                yield part, self.stages - 1 if is_after or "final" in name.rpartition(".")[2] else 0

    def _require_separate(self, stages: list[tuple[nn.Module, int]], head: nn.Module | None) -> None:
        config, holders = self.backbone.config.get_text_config(), dict[Tensor, int]()
        if getattr(config, "num_kv_shared_layers", 0) or "shared" in (getattr(config, "indexer_types", None) or ()):
            self._refuse("some of its layers use the keys of earlier ones")
        for part, stage in stages:
            if part is not head and any(holders.setdefault(each, stage) != stage for each in part.parameters(False)):
                self._refuse("its layers share weights")

    def _note_output(self, layer: nn.Module, _: Any, output: Any) -> None:
        if isinstance(output, Sequence):
            self._tuple_sizes[layer], output = len(output), output[0]
        self.trailing_shape = tuple(output.shape[2:])

    def _skip(self, layer: nn.Module, incoming: Tensor | None, /, *_: Any, **__: Any) -> Any:
        size = self._tuple_sizes.get(layer)
        return incoming if size is None else (incoming, *[None] * (size - 1))

    def _refuse(self, reason: str) -> NoReturn:
        raise UsageError(f"pipeline_parallel_size must be 1 for {self.backbone.config.model_type}, as {reason}.")


class _BoundaryReached(Exception):
    """Carries the states out of the model's loop over its layers."""


def _stop(hidden_states: Tensor, *_: Any, **__: Any) -> NoReturn:
    raise _BoundaryReached(hidden_states)


def _too_early(part: nn.Module, /, *_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(f"a {type(part).__name__} of the last stage runs before the layers")


def _stand_in(part: nn.Module, incoming: Tensor | None, /, *inputs: Any, **_: Any) -> Tensor:
    """The model makes its masks and rotary embeddings by the shape and type of this, and never by its numbers."""
    assert incoming is not None
    if isinstance(part, nn.Embedding):
        return incoming.new_zeros(*incoming.shape[:2], part.embedding_dim)
    return inputs[0]


@contextmanager
def shadowed(module: nn.Module, **attributes: Any) -> Iterator[None]:
    own = vars(module)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)
