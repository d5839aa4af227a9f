"""The routers of a mixture: which experts they choose, and routing replay, which overrides that.

Only the choice is replayed. The router still computes the chosen experts' weights, and so still learns.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from lit_rlhf.errors import UsageError, warn
from lit_rlhf.models.experts import count_of, experts_for_a_token, stacked_experts, takes_choices
from lit_rlhf.models.layout import Layout, Sequences
from lit_rlhf.parallel.transfer import to_device


@dataclass
class Routing:
    """One micro-batch's choices, as a table [tokens, layers, k]: each prompt once, followed by its responses."""

    routers: "Routers"  # that it is meant for; a reference in the same pass chooses for itself
    table: Tensor | None = None  # to replay. If there is none, the pass leaves one, with 0 for what others computed


@dataclass
class _Pass:
    """By layer, for each position of the layout."""

    replayed: Tensor | None  # [positions, layers, k]
    chosen: dict[int, Tensor] = field(default_factory=dict)  # [positions, k], as the experts got them
    overruled: dict[int, Tensor] = field(default_factory=dict)  # [positions, k] True where the router disagreed


class Routers:
    """Those of all layers. Make them before the model is sharded."""

    def __init__(self, model: PreTrainedModel) -> None:
        blocks = _blocks(model)
        self.kind, self.for_a_token = model.config.model_type, experts_for_a_token(model.config)
        self.layers = [int(re.findall(r"\d+", name)[-1]) for name in blocks]  # their numbers among all, dense or not
        self.experts = max(count_of(experts) for _, experts in blocks.values())
        self.dtype = torch.uint8 if self.experts <= 256 else torch.int32
        self._pass: _Pass | None = None
        self._counts: Tensor | None = None
        self._is_verified = False
        for layer, (block, experts) in enumerate(blocks.values()):
            block.forward = partial(self._forward, layer, block.forward)
            experts.register_forward_pre_hook(partial(self._note, layer))

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self | None:
        return cls(model) if _blocks(model) and experts_for_a_token(model.config) else None

    def blank(self, tokens: int) -> Tensor:
        """Choices for tokens whose output nothing reads, far apart so that no one rank gets all. [tokens, layers, k]"""
        spread = torch.arange(self.for_a_token, device="cpu") * self.experts // self.for_a_token
        return spread.to(self.dtype).repeat(tokens, len(self.layers), 1)

    @contextmanager
    def following(self, sequences: Sequences, lay_out: Callable[[Sequences], Layout]) -> Iterator[None]:
        """Around a forward pass. One with gradients counts towards the load."""
        routing = sequences.routing if sequences.routing and sequences.routing.routers is self else None
        if routing is None and not torch.is_grad_enabled():
            yield
            return
        layout = lay_out(_numbered(sequences))
        lines, replayed = layout.inputs["input_ids"].flatten(), None
        if routing is not None and routing.table is not None:
            replayed = to_device(torch.cat([self.blank(1), routing.table]), lines.device)[lines]
        with _ActivePass(self, done := _Pass(replayed)):
            yield
        if replayed is not None:
            self._verify_replay(done)
        elif routing is not None:
            routing.table = self._table(done, lines, sequences.packed_tokens)
        if torch.is_grad_enabled():
            self._count(done, layout.read_at)

    def again(self) -> AbstractContextManager[None]:
        """For gradient checkpointing: around the recomputation of a layer of the pass that is running now."""
        return nullcontext() if self._pass is None else _ActivePass(self, _Pass(self._pass.replayed))

    def take_counts(self) -> Tensor:
        """This rank's since the last call. For each layer, each expert's tokens and then the choices overruled."""
        counts, self._counts = self._counts, None
        return self._zero_counts(torch.device("cpu")) if counts is None else counts.cpu()

    def _forward(self, layer: int, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._pass is None or self._pass.replayed is None:
            return plain(*args, **kwargs)
        return _replay(self._pass, layer, self.experts, partial(plain, *args, **kwargs))

    @torch.compiler.disable
    def _note(self, layer: int, experts: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        if self._pass is not None:
            self._pass.chosen[layer] = arguments[1].to(self.dtype)

    def _table(self, done: _Pass, lines: Tensor, tokens: int) -> Tensor:
        table = lines.new_zeros(1 + tokens, len(self.layers), self.for_a_token, dtype=self.dtype)
        for layer, chosen in done.chosen.items():
            table[lines, layer] = chosen
        return table[1:]

    def _count(self, done: _Pass, read_at: Tensor) -> None:
        """Only where a response token is predicted, so that neither padding nor the micro-batches change the load."""
        self._counts = counts = self._zero_counts(read_at.device) if self._counts is None else self._counts
        for layer, chosen in done.chosen.items():
            experts = chosen[read_at].flatten().long()
            counts[layer].index_add_(0, experts, torch.ones_like(experts))
        for layer, overruled in done.overruled.items():
            counts[layer, -1] += overruled[read_at].sum()

    def _zero_counts(self, device: torch.device) -> Tensor:
        return torch.zeros(len(self.layers), self.experts + 1, dtype=torch.long, device=device)

    def _verify_replay(self, done: _Pass) -> None:
        """Only once, as the host waits for it. A layer that routes by the token's id has nothing to replay."""
        if self._is_verified or done.replayed is None:
            return
        if done.chosen and not done.overruled:
            warn(f"routing_replay has no effect on {self.kind}, whose routers do not rank the experts alone.")
        for layer in done.overruled:
            if not torch.equal(done.chosen[layer].sort().values, done.replayed[:, layer].sort().values):
                raise UsageError(f"routing_replay must be none for {self.kind}, whose routers do not follow it.")
        self._is_verified = True


def replay_obstacle(model: PreTrainedModel) -> str | None:
    """For a mixture. One on the meta device will do."""
    if not (blocks := _blocks(model)) or not experts_for_a_token(model.config):
        return "its experts have code of their own"
    if getattr(model.config.get_text_config(), "loop_num_passes", 1) > 1:
        return "some of its layers run several times, each with other experts"
    kinds = {type(part) for block, _ in blocks.values() for part in (block, *block.children())}
    return None if any(".topk(" in inspect.getsource(kind) for kind in kinds) else "its routers take no top-k"


def _blocks(model: nn.Module) -> dict[str, tuple[nn.Module, nn.Module]]:
    """By name, each module that holds a router and its experts, with those experts."""
    stacked = set(filter(takes_choices, stacked_experts(model)))
    return {
        name: (part, child) for name, part in model.named_modules() for child in part.children() if child in stacked
    }


def _numbered(sequences: Sequences) -> Sequences:
    """With each token's line in the table for its id, a layout shows which position has which line. Padding has 0."""
    prompts, responses, start = [], [], 1
    for prompt, group in groupby(zip(sequences.prompts, sequences.responses, strict=True), lambda pair: pair[0]):
        lines = tuple(range(start, start := start + len(prompt)))
        for _, response in group:
            prompts.append(lines)
            responses.append(torch.arange(start, start := start + len(response), device="cpu"))
    return Sequences(tuple(prompts), tuple(responses), sequences.width)


@dataclass
class _ActivePass(AbstractContextManager[None]):
    """Unlike a generator, it can be entered again, as in a second backward pass through one graph."""

    routers: Routers
    running: _Pass

    def __enter__(self) -> None:
        self.routers._pass = self.running

    def __exit__(self, *_: object) -> None:
        self.routers._pass = None


@torch.compiler.disable
def _replay(running: _Pass, layer: int, experts: int, block: Callable[[], Any]) -> Any:
    with _ReplayedTopK(running, layer, experts):
        return block()


class _ReplayedTopK(TorchFunctionMode):
    """Each architecture scores its experts in its own way, but all then take `topk` of the scores."""

    def __init__(self, running: _Pass, layer: int, experts: int) -> None:
        super().__init__()
        assert running.replayed is not None
        self.running, self.layer, self.experts, self.replayed = running, layer, experts, running.replayed[:, layer]
        self._masked: tuple[Tensor, Tensor] | None = None  # the scores of the best groups of experts, and those of all

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function is Tensor.masked_fill and result.shape[-1] == self.experts:
            self._masked = result, args[0]
        if function not in (torch.topk, Tensor.topk):
            return result
        scores, own = args[0], result.indices
        if scores.shape[-1] != self.experts or own.numel() != self.replayed.numel():  # it ranks groups of experts
            return result
        if self._masked is not None and scores is self._masked[0]:  # a replayed expert may be in another group
            scores = self._masked[1]
        chosen = self.replayed.long()
        self.running.overruled[self.layer] = (chosen[:, :, None] != own.reshape(len(chosen), 1, -1)).all(-1)
        return torch.return_types.topk((scores.gather(-1, chosen.view_as(own)), chosen.view_as(own)))
