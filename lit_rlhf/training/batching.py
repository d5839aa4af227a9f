"""Cuts a rollout into mini-batches, one for each update."""

from dataclasses import dataclass

import torch

from lit_rlhf.errors import UsageError, require_positive
from lit_rlhf.rollout import Rollout


@dataclass(frozen=True)
class Batching:
    update_epochs: int
    mini_batches: int
    mini_batch_responses: int | None

    def __post_init__(self) -> None:
        require_positive(**vars(self))

    def updates_per_epoch(self, responses: int) -> int:
        if self.mini_batch_responses is None:
            return min(self.mini_batches, responses)
        if responses % self.mini_batch_responses:
            raise UsageError(
                f"mini_batch_responses is {self.mini_batch_responses}, which does not divide the {responses} "
                "responses of an iteration (prompts_per_iteration × samples_per_prompt)."
            )
        return responses // self.mini_batch_responses

    def mini(self, rollout: Rollout) -> list[list[int]]:
        """The rows of each update, over all epochs. Groups stay together, so that they share their prompt."""
        stream, count = torch.Generator().manual_seed(rollout.seed), self.updates_per_epoch(len(rollout))
        batches: list[list[int]] = []
        for _ in range(self.update_epochs):
            place = torch.randperm(rollout.group_count, generator=stream)
            batches += [rows.tolist() for rows in place[rollout.group].argsort(stable=True).tensor_split(count)]
        return batches
