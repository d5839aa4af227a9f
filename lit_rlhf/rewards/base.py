"""What a reward is."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from lit_rlhf.errors import UsageError, first_line
from lit_rlhf.reasoning import after_reasoning

if TYPE_CHECKING:
    import torch

    from lit_rlhf.rollout import Prompt, Sample

# A part is written beside these in rollouts/, and logged beside those as reward/NAME.
_RESERVED_NAMES = (
    *("step", "prompt", "response", "truncated", "transcript", "score"),
    *("score_stderr", "std", "flat_groups", "levels", "ground_truths", "unscored"),
)
_LARGEST_SCORE = 3.4e38  # any more is infinite in the float32 that training uses


@dataclass(frozen=True, slots=True)
class Verdict:
    """A score, and how it came about. Without a score the reward failed, unless the outcome is `abstained`."""

    score: float | None
    outcome: str = "scored"
    detail: str = ""  # the answer that was found, or what went wrong
    extras: Mapping[str, float] = field(default_factory=dict)  # their means are logged as reward/NAME_KEY

    @classmethod
    def of(cls, result: Any) -> Self:
        """From what a reward gave for one response."""
        if result is None:
            return cls(None, "abstained", "it gave None")
        verdict = result if isinstance(result, cls) else cls(result)
        if verdict.score is None:
            return verdict
        score = float(verdict.score)  # it may be a tensor, or NumPy's
        if abs(score) <= _LARGEST_SCORE:
            return replace(verdict, score=score)
        return cls(None, "invalid", f"it gave {score}")

    @property
    def failed(self) -> bool:
        return self.score is None and self.outcome != "abstained"


@dataclass(frozen=True)
class Progress:
    """How far the run is, under the names of TRL's `trainer_state`."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0


class Reward(ABC):
    """Scores responses. A constructor only stores its arguments; `start` loads what is heavy.

    Subclass it for a reward that needs the device, and name the class in a config as `class_path: module.Class`. It
    runs in the trainer's process: `check(prompts)` looks at the data, `start(device)` loads weights, and
    `__call__(samples)` gives a number, `None` or a `Verdict` for each sample.
    `lit_rlhf.rewards.base.conclusion(sample)` is the response without its reasoning. Set `is_grader` to whether it
    compares with a ground truth, and `is_model = True` on a reward model, so that the callbacks can tell the task from
    its penalties.

    Args:
        name: Its part is logged as reward/NAME.
        weight: Its factor in the total score.
    """

    is_sharded = False  # whether all ranks must call it together, even with no sample
    is_shaping = False  # whether it only adjusts another reward's score, and so cannot stand in for it
    is_grader: bool | None = None  # whether it compares with a ground truth; beside one, a False marks a mere bonus
    is_model = False  # whether it asks a model, which makes it the task's own too, and costly
    reads_environments = False  # whether it needs each episode's environment, and so can score no stored response
    outcomes: tuple[str, ...] = ()  # those that are counted, as reward/NAME_OUTCOME
    max_missing = 0.5  # the run ends once it has left more than this share of a batch unscored,
    patience = 10  # in this many iterations in a row
    progress = Progress()

    def __init__(self, name: str, weight: float = 1.0) -> None:
        if not math.isfinite(weight):
            raise UsageError(f"The weight of the reward {name!r} must be a number, not {weight}.")
        self.name = f"{name}_part" if name in _RESERVED_NAMES else name
        self.weight = weight

    def check(self, prompts: Sequence[Prompt]) -> None:  # noqa: B027
        """Raise `UsageError` if scoring these prompts' responses cannot work. Loads no weights."""

    def reference(self, prompt: Prompt) -> str | None:
        """A response that must be right, if the prompt's row holds one. `lit-rlhf check` tries it."""
        return None

    def start(self, device: torch.device) -> None:  # noqa: B027
        """Get ready to score."""

    def close(self) -> None:  # noqa: B027
        """Free what `start` took."""

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values that a resume is to bring back."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """It comes before `start`."""

    @abstractmethod
    def __call__(self, samples: Sequence[Sample]) -> Sequence[Verdict | float | None]:
        """One score for each sample, in order. `None` means that this reward has no opinion."""

    def verdicts(self, samples: Sequence[Sample]) -> list[Verdict]:
        """Call it, and hold it to its contract."""
        results = self(samples) if samples or self.is_sharded else []
        try:
            verdicts = [Verdict.of(result) for result in results]
        except (TypeError, ValueError, OverflowError) as error:
            raise UsageError(
                f"The reward {self.name!r} must give a number or None for each response: {first_line(error)}"
            ) from error
        if len(verdicts) != len(samples):
            raise UsageError(f"The reward {self.name!r} gave {len(verdicts)} scores for {len(samples)} responses.")
        return verdicts


def require_ground_truth(prompt: Prompt, reward: Reward) -> Any:
    if prompt.ground_truth is None:
        raise UsageError(
            f"{prompt.origin} has no ground truth for the reward {reward.name!r}. "
            "Add a column ground_truth or answer, or name one with data.ground_truth_column."
        )
    return prompt.ground_truth


def conclusion(sample: Sample) -> str:
    """What follows the reasoning, and the last tool's result. Reasoning that was cut off leaves nothing."""
    if messages := getattr(sample, "messages", None):
        return messages[-1]["content"] if messages[-1]["role"] == "assistant" else ""
    return after_reasoning(getattr(sample, "with_think_tags", None) or sample.response)
