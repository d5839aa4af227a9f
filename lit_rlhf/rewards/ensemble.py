"""Several reward models as one. A hack that fools one of them seldom fools all."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

import torch
from torch import Tensor

from lit_rlhf.errors import UsageError, require_between, require_choice
from lit_rlhf.parallel import ranks
from lit_rlhf.rewards.base import Reward, Verdict
from lit_rlhf.rewards.classifier import ClassifierReward
from lit_rlhf.rollout import Prompt, Sample


class EnsembleReward(Reward):
    """Combines several reward models, since a hack that fools one seldom fools all.

    Their scales differ, so each is standardised by its mean and standard deviation on the first batch that the run
    scores. That scale then stays, also over a resume, and the score starts near 0. A response that one member cannot
    score has no score.

    reward/NAME_disagreement is the members' standard deviation on that scale. It rises when the policy finds something
    that one of them overrates, and `callbacks/disagreement.yaml` rolls back when it is above 1 three times in a row.

    Args:
        models: Two or more reward models by name or path, or rewards such as a `ClassifierReward` with options.
        combine: `min`, or `mean_minus_std` for the members' mean minus their standard deviation.
        std_coef: The coefficient of that standard deviation.
        name: Its part is logged as reward/NAME.
        weight: Its factor in the total score.
    """

    is_model = is_sharded = True

    def __init__(
        self,
        models: Sequence[Reward | str],
        combine: str = "min",
        *,
        std_coef: float = 1.0,
        name: str = "ensemble",
        weight: float = 1.0,
    ) -> None:
        super().__init__(name, weight)
        require_choice("combine", combine, ("min", "mean_minus_std"))
        require_between(0, std_coef=std_coef)
        if isinstance(models, str) or len(models) < 2:
            raise UsageError("An ensemble needs a list of two or more models. For one, use ClassifierReward.")
        if not all(isinstance(each, Reward | str | PathLike) for each in models):
            raise UsageError("An ensemble's models must be names, folders or rewards.")
        self.members = [each if isinstance(each, Reward) else ClassifierReward(str(each)) for each in models]
        if any(abs(member.weight) != 1 for member in self.members):
            raise UsageError("An ensemble puts its members on one scale, so a member's weight can only be 1 or -1.")
        self.combine, self.std_coef = combine, std_coef
        self._scales: Tensor | None = None  # [2, members] means and deviations. Fixed, so that scores stay comparable

    def check(self, prompts: Sequence[Prompt]) -> None:
        for member in self.members:
            member.check(prompts)

    def start(self, device: torch.device) -> None:
        for member in self.members:
            member.start(device)

    def close(self) -> None:
        for member in self.members:
            member.close()

    def __call__(self, samples: Sequence[Sample]) -> list[Verdict]:
        for member in self.members:
            member.progress = self.progress
        by_member = [member.verdicts(samples) for member in self.members]
        rows = [
            [torch.nan if each.score is None else each.score for each in row] for row in zip(*by_member, strict=True)
        ]
        standard = self._standardised(rows) * torch.tensor([member.weight for member in self.members])
        spread = standard.std(-1, correction=0) if rows else torch.zeros(0)
        scores = standard.amin(-1) if self.combine == "min" else standard.mean(-1) - self.std_coef * spread
        return [
            next((each for each in verdicts if each.score is None), Verdict(score, extras={"disagreement": gap}))
            for *verdicts, score, gap in zip(*by_member, scores.tolist(), spread.tolist(), strict=True)
        ]

    def state_dict(self) -> dict[str, Any]:
        return {"members": self._identities, "scales": self._scales}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["members"] == self._identities:
            self._scales = state["scales"]

    def _standardised(self, rows: list[list[float]]) -> Tensor:
        scores = self._table(rows)
        if self._scales is not None:
            return (scores - self._scales[0]) / self._scales[1]
        every = self._table(ranks.join(lambda: rows))
        every = every[every.isfinite().all(-1)]
        mean = every.mean(0)
        deviation = (every - mean).square().mean(0).sqrt()
        has_spread = deviation > 1e-6 * mean.abs()
        if has_spread.all():  # or else the next responses are to set the scale
            self._scales = torch.stack([mean, deviation])
        return (scores - mean) / torch.where(has_spread, deviation, 1.0)

    def _table(self, rows: list[list[float]]) -> Tensor:
        return torch.tensor(rows, dtype=torch.float64).view(len(rows), len(self.members))

    @property
    def _identities(self) -> list[str]:
        """Without their folders, which may move."""
        sources = (each.source.name if isinstance(each, ClassifierReward) else each.name for each in self.members)
        return [source.rstrip("/").rpartition("/")[2] for source in sources]
