"""What the RL module does with a rollout besides updating: the teacher's rewards, and held-out prompts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lit_rlhf.algorithms.masked import masked
from lit_rlhf.host import TEACHER
from lit_rlhf.models.actor import Actor
from lit_rlhf.modules.base import BaseModule
from lit_rlhf.rollout import Rollout, response_rows
from lit_rlhf.training.validation import Validation


class OnPolicyModule(BaseModule):
    has_rewards = True  # or else the teacher is all that it learns from

    def teacher_rewards(self, rollout: Rollout, logprobs: Tensor) -> Tensor:
        """Each token's log-prob under the teacher, less `logprobs`, the policy's. [N]

        Its mean estimates minus the KL to the teacher. In a run with no rewards, that becomes a response's score.
        """
        assert self._teacher is not None
        rewards = masked(self._logprobs(self._teacher, rollout) - logprobs, rollout.batch.loss_mask)
        totals = rollout.batch.sums(rewards)
        if not self.has_rewards and list(rollout.parts) == [TEACHER]:
            rollout.parts[TEACHER].copy_(rollout.scores.copy_(totals / rollout.policy_tokens.clamp(min=1)))
        if self.trainer.training:
            self.log("kl/teacher", -totals.sum() / rollout.policy_tokens.sum().clamp(min=1))
        return rewards

    def validation_step(self, rollout: Rollout, batch_idx: int) -> None:
        self._validation.add(rollout, teacher_kl=self._teacher_kls(rollout))

    def on_validation_epoch_start(self) -> None:
        self._validation = Validation()

    def on_validation_epoch_end(self) -> None:
        self.log_held_out(self._validation.metrics())

    def predict_step(self, rollout: Rollout, batch_idx: int) -> list[dict[str, Any]]:
        """This rank's responses, as in `rollouts/`."""
        self._teacher_kls(rollout)
        return response_rows(
            rollout, dict(zip(rollout.batch.own_rows, rollout.own_samples, strict=True)), self.global_step
        )

    @torch.inference_mode(False)  # FSDP2 cannot gather under it
    @torch.no_grad()
    def _teacher_kls(self, rollout: Rollout) -> Sequence[float]:
        """For each response, in nats a token."""
        if self._teacher is None:
            return ()
        rewards = self.teacher_rewards(rollout, self._logprobs(self.actor, rollout))
        return (-rollout.batch.sums(rewards) / rollout.policy_tokens.clamp(min=1)).tolist()

    def _logprobs(self, actor: Actor, rollout: Rollout) -> Tensor:
        return self.runner.forward(actor, rollout.batch, lambda rows: [actor(rows, rollout.temperature).logprobs])[0]
