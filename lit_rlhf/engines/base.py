"""The contract that every engine keeps."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import torch
from torch import Tensor

from lit_rlhf.engines.trainer_memory import TrainerMemory
from lit_rlhf.errors import UsageError
from lit_rlhf.host import Adapter, ModelSource, Weights
from lit_rlhf.rollout import TokenIds
from lit_rlhf.truncation import TopKTopP

FinishReason = Literal["stop", "length", "abort"]  # the last only from a dispatcher, before a weight update


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    stop_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    temperature: float = 1.0  # 0 is greedy
    truncation: TopKTopP = field(default_factory=TopKTopP)
    list_width: int = 0  # of `Completion.kept`; 0 if that is not wanted


@dataclass(frozen=True)
class Request:
    """One response to sample. It depends on its seed, not on the requests around it."""

    prompt: TokenIds
    seed: int


@dataclass(frozen=True)
class Completion:
    ids: TokenIds  # up to and with the stop token, or the token that completes a stop string
    logprobs: tuple[float, ...]  # under the distribution drawn from: tempered, truncated and renormalised
    finish_reason: FinishReason
    kept: Tensor | None = field(default=None, compare=False)  # [tokens, list_width] from `list_kept`; optional
    # In a mixture, those that each token went to, from the prompt's first to the last but one. [tokens, layers, k]
    experts: Tensor | None = field(default=None, compare=False)

    def cut(self, length: int, finish_reason: FinishReason) -> Self:
        ids, logprobs, kept = self.ids[:length], self.logprobs[:length], self.kept
        kept = None if kept is None else kept[:length].clone()  # a view would hold a whole batch of full length
        experts = None if self.experts is None else self.experts[: len(self.experts) - len(self.ids) + len(ids)]
        return replace(self, ids=ids, logprobs=logprobs, finish_reason=finish_reason, kept=kept, experts=experts)

    def followed_by(self, rest: "Completion") -> Self:
        ids, logprobs = self.ids + rest.ids, self.logprobs + rest.logprobs
        lists = [part.kept for part in (self, rest) if part.kept is not None]  # a part with no tokens may have none
        kept = torch.cat(lists) if lists else None
        experts = continued(self.experts, rest.experts)
        return replace(self, ids=ids, logprobs=logprobs, finish_reason=rest.finish_reason, kept=kept, experts=experts)


def continued(earlier: Tensor | None, later: Tensor | None) -> Tensor | None:
    """The experts of two requests for one sequence. A token keeps those with which its successor was drawn."""
    if earlier is None or later is None:
        return later if earlier is None else earlier
    return torch.cat([earlier, later[len(earlier) :]])


class Engine(ABC):
    """Samples from the policy. A constructor only stores its arguments; `start` does the work."""

    dtype = torch.float32  # that it computes in, once started
    ranks_per_replica = 1  # neighbouring ranks that must be given the same requests
    offload_trainer = False  # whether it needs the trainer's device memory while it starts and samples
    overlap = False  # whether it asks for a max_staleness of at least 1
    is_colocated = False  # whether it shares the trainer's device by turns, and so can never run ahead
    runs_ahead = False  # whether it samples in a thread while the trainer's weights change; set before `start`
    most_tokens: int | None = None  # in a sequence, where the user has fixed that; known after `check`
    holds_weights = True  # False while `rest` has dropped them
    trainer_memory = TrainerMemory()  # that it must leave free; set before `start`
    policy_adapter: Adapter | None = None  # for an engine that takes it unmerged; set before `start`

    def check_policy(self, source: ModelSource) -> None:  # noqa: B027
        """Raise `UsageError` for a policy that it cannot run on any machine. `lit-rlhf check` asks only this."""

    def check(self, source: ModelSource, longest: int) -> None:
        """Raise `UsageError` if it cannot work here. This comes first, before any weights load."""
        self.check_policy(source)

    def ask_for_experts(self) -> None:
        """Before `start`: fill in `Completion.experts` from now on."""
        raise UsageError(
            f"routing_replay is sampler, but {type(self).__name__} does not say which experts it chose. "
            "Use vLLM, or set routing_replay to trainer."
        )

    @abstractmethod
    def start(self, source: ModelSource, device: torch.device, longest: int) -> None:
        """Get ready for sequences of up to `longest` tokens. `load_weights` follows before any sampling."""

    @abstractmethod
    def load_weights(self, weights: Weights) -> None:
        """Take the policy's weights, and forget all that was computed from the old ones."""

    @abstractmethod
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """One completion for each request, in order."""

    def wake(self) -> None:  # noqa: B027
        """Take back the memory that `rest` gave up. Sampling follows."""

    def rest(self) -> None:  # noqa: B027
        """The trainer works next, and may need the memory."""

    def close(self) -> None:  # noqa: B027
        """Free what `start` took."""
