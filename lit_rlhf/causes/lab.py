"""All that a callback knows of the DataModule that runs its experiments. Every rank must make the same calls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from lit_rlhf.causes.archive import Archive, Scored
from lit_rlhf.causes.explanation import Explanation
from lit_rlhf.rollout import Prompt, Sample, Scores


@dataclass(frozen=True)
class Attempts:
    """Fresh responses to one prompt."""

    responses: Sequence[Scored]
    entropy: float  # estimated from the log-probs of their tokens


class Lab(Protocol):
    archive: Archive
    is_holding: bool  # while it is set, no batch is archived, and missing scores do not end the run

    @property
    def has_environment(self) -> bool:
        """Whether responses also depend on tools."""

    @property
    def can_score(self) -> bool:
        """Not where a teacher's log-probs stand in for rewards."""

    @property
    def shares_reward(self) -> bool:
        """Whether validation is scored by the training reward."""

    @property
    def penalty_weights(self) -> Mapping[str, float]:
        """Of the rewards that are not the task's own: penalties and bonuses."""

    def sample(self, prompts: Sequence[Prompt]) -> list[Attempts]:
        """From the module's weights as they are now, with the same seeds each time in an iteration."""

    def score(self, samples: Sequence[Sample], as_validation: bool = False) -> list[Scores]: ...

    def has_second_opinion(self) -> bool:
        """Whether validation has a reward of its own that is cheap, and can score the training prompts."""

    def mend(self, found: Explanation) -> None:
        """Turn down the penalty that is winning, or learn from validation's reward in place of a gamed one."""

    def take_changes(self) -> list[Explanation]:
        """What has changed since the checkpoint that the run resumed from. Only the first to ask is told."""


def lab_of(trainer: Any) -> Lab | None:
    lab = getattr(trainer.datamodule, "lab", None)
    is_ours = isinstance(getattr(lab, "archive", None), Archive)  # somebody's own may mean anything
    return lab if is_ours and getattr(lab, "can_score", True) else None
