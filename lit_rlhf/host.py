"""All that a DataModule knows of its module."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Protocol, runtime_checkable

from torch import Tensor, nn

TEACHER = "teacher"  # the part of the score, in a run that has a teacher and no rewards
PolicyArgument = str | PathLike[str] | nn.Module
NamedWeights = Iterator[tuple[str, Tensor]]
LoraFactors = Mapping[str, tuple[Tensor, Tensor]]  # by layer: A, and B times the scale


@dataclass(frozen=True)
class Adapter:
    """The shape of a policy's LoRA adapter."""

    rank: int
    saved_names: Mapping[str, str | None]  # its layers' names in checkpoint files; None if they are rearranged there


class Weights(Protocol):
    """A policy's weights as whole tensors, gathered one by one. Every rank must read a stream to its end."""

    def live(self) -> NamedWeights:
        """As the transformers model holds them."""

    def saved(self) -> NamedWeights:
        """As its checkpoint files hold them, which is what vLLM reads."""

    def adapter(self) -> Adapter | None:
        """The LoRA adapter that is merged into both, if any. This gathers nothing."""

    def base(self) -> "Weights":
        """The same without the adapter."""

    def lora_factors(self) -> LoraFactors:
        """The adapter's own matrices, all at once."""


@dataclass(frozen=True)
class ModelSource:
    """Where a Hugging Face model comes from."""

    name: str
    trust_remote_code: bool = False
    processor: Any = field(default=None, compare=False, repr=False)  # in a run with images, its `Processor`
    trains_vision_tower: bool = field(default=False, compare=False)

    @property
    def lasting_name(self) -> str:
        """One that holds in any working folder."""
        return str(Path(self.name).absolute()) if Path(self.name).is_dir() else self.name


@dataclass(frozen=True)
class RolloutPlan:
    """What an algorithm needs of each rollout."""

    samples_per_prompt: int
    greedy_baseline: bool = False
    # Unless the data's own options say otherwise:
    resample_flat_groups: int = 0
    overlong_buffer: float = 0.0  # the last share of max_new_tokens, over which an OverlongPenalty sets in
    needs_experts: bool = False  # the sampler's choice of them for each token, in a mixture


@runtime_checkable
class PolicyHost(Protocol):
    policy_source: ModelSource

    def plan_rollouts(self, prompts: int, samples_per_prompt: int | None) -> RolloutPlan:
        """Accept this batch size or raise `UsageError`. `None` asks for the algorithm's usual group."""

    def policy_weights(self) -> Weights: ...

    def offloaded(self, keep_policy: bool = False) -> AbstractContextManager[None]:
        """Leave the device to the engine for a while. With `keep_policy`, the policy's weights can still be read."""


@runtime_checkable
class Student(Protocol):
    """A `PolicyHost` that may have a teacher."""

    teacher_source: ModelSource | None

    def learn_from_teacher_alone(self) -> None:
        """There are no rewards, so the module is to fill in the scores."""


@runtime_checkable
class ImageHost(Protocol):
    def take_processor(self, processor: Any) -> None:
        """The data has images. This comes before the models are built."""


@dataclass(frozen=True)
class TextFormat:
    """How the training rows were written, which the result must know."""

    tokenizer: Any
    end_of_turn: int | None  # the token that closes the assistant's turns; None if no row was a chat


@runtime_checkable
class SupervisedHost(Protocol):
    task: ClassVar[str]
    trained_role: ClassVar[str]
    row_columns: ClassVar[Mapping[str, float | None]]
    policy_source: ModelSource

    def take_text_format(self, text_format: TextFormat) -> None: ...
