"""The DataModule's side of a callback's experiments, and of the remedies that change the reward."""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from lit_rlhf.causes.archive import Archive, Batch, Scored
from lit_rlhf.causes.explanation import Explanation
from lit_rlhf.causes.lab import Attempts
from lit_rlhf.causes.reward_check import check_reward, check_validation_reward
from lit_rlhf.errors import UsageError, warn
from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.stopwatch import Stopwatch
from lit_rlhf.prompts.batches import PromptBatch, TrainingBatches, ValidationBatches, derive_seed
from lit_rlhf.rewards.mix import RewardMix, Unscored
from lit_rlhf.rollout import Prompt, Rollout, Sample, Scores
from lit_rlhf.sampling.agent_loop import Response
from lit_rlhf.sampling.rollout_worker import RolloutConfig, RolloutWorker

MOST_RESPONSES, MOST_BATCHES = 256, 8  # in one experiment, from each set of weights


class Experiments:
    """A `lit_rlhf.causes.lab.Lab`."""

    def __init__(
        self,
        training: RolloutConfig,
        validation: RolloutConfig,
        train_batches: TrainingBatches,
        val_batches: ValidationBatches,
        worker: Callable[[], tuple[RolloutWorker, Stopwatch]],
        has_environment: bool,
        training_prompts: Sequence[Prompt],
    ) -> None:
        self.training, self.validation, self.has_environment = training, validation, has_environment
        self.train_batches, self.val_batches, self._worker = train_batches, val_batches, worker
        self.archive, self._to_check = Archive(), training_prompts
        self._step = 0
        self._saved_setting: dict[str, int] | None = None
        self._validation_fits: bool | None = None

    @property
    def is_holding(self) -> bool:
        return self.training.mix.tolerates_missing

    @is_holding.setter
    def is_holding(self, value: bool) -> None:
        self.training.mix.tolerates_missing = self.validation.mix.tolerates_missing = value

    @property
    def can_score(self) -> bool:
        return not any(isinstance(each, Unscored) or each.reads_environments for each in self.training.mix.rewards)

    @property
    def shares_reward(self) -> bool:
        return self.validation.mix is self.training.mix

    @property
    def penalty_weights(self) -> Mapping[str, float]:
        return self.training.mix.penalty_weights

    def note_training(self, rollout: Rollout, step: int) -> None:
        self._step, batch = step, Batch.of(rollout.rounds[0] if rollout.rounds else rollout, step)
        self.archive.latest = [batch]
        if self.is_holding:
            self.archive.recent[-1:] = [batch]
        else:
            self.archive.add(batch)

    def note_validation(self, rollout: Rollout, step: int) -> None:
        batch = [Batch.of(rollout, step)]
        self.archive.validation = self.archive.validation or batch
        self.archive.latest = batch if self.shares_reward else self.archive.latest

    @torch.inference_mode(False)
    @torch.no_grad()
    def sample(self, prompts: Sequence[Prompt]) -> list[Attempts]:
        if not prompts:  # as just after a new baseline
            return []
        training = self.training
        total = min(MOST_RESPONSES, MOST_BATCHES * self.train_batches.size * training.samples_per_prompt)
        config = RolloutConfig(training.sampling, math.ceil(total / len(prompts)), training.mix)
        worker, watch = self._worker()
        worker.collector.discard_ahead()  # the weights may be a snapshot's, which must write nothing for training
        batch = PromptBatch(prompts, derive_seed(self._step, 0, 0, 0), for_training=False)
        with training.mix.aside():
            groups = worker.generate(batch, config, watch)
        shares = ranks.gather(lambda: [group.responses for group in groups])
        return [
            _attempts([response for share in shares for response in share[at]], group.scores)
            for at, group in enumerate(groups)
        ]

    @torch.inference_mode(False)
    @torch.no_grad()
    def score(self, samples: Sequence[Sample], as_validation: bool = False) -> list[Scores]:
        mix = (self.validation if as_validation else self.training).mix
        with mix.aside():
            return mix(samples)

    def has_second_opinion(self) -> bool:
        mix = self.validation.mix
        if self.shares_reward or not self.val_batches or self.training.mix.adopted or mix.is_costly:
            return False
        if self._validation_fits is None:
            self._validation_fits = _can_score(mix, self._to_check)
        return self._validation_fits

    def mend(self, found: Explanation) -> None:
        if found.part:
            self.training.mix.turn_down(found.part, found.factor)
        else:
            self.training.mix.adopt(self.validation.mix)

    def take_changes(self) -> list[Explanation]:
        saved, self._saved_setting = self._saved_setting, None
        if saved is None:
            return []
        changed = {name for name, value in self._setting().items() if saved[name] != value}
        training: Explanation | None
        validation: Explanation | None
        if "rewards" in changed:  # which may not even take the stored prompts
            training = Explanation("reward changed", "the rewards are not those of the checkpoint", "training")
        elif "prompts" in changed:
            evidence = "the training prompts, or how they are sampled, are not those of the checkpoint"
            training = Explanation("prompts", evidence, "all" if self.shares_reward else "training")
        else:
            training = check_reward(self, is_resumed=not self.is_holding)
        if "validation" in changed:
            validation = Explanation("validation changed", "validation is not that of the checkpoint", "validation")
        else:
            validation = check_validation_reward(self)
        return [change for change in (training, validation) if change and not change.is_outage]

    def state_dict(self) -> dict[str, Any]:
        return {
            "archive": self.archive.state_dict(),
            "setting": self._saved_setting or self._setting(),
            "mix": self.training.mix.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any], lift_remedies: bool) -> None:
        self.archive.load_state_dict(state["archive"])
        self._saved_setting = state["setting"]
        if not lift_remedies and state["setting"]["rewards"] == self._setting()["rewards"]:
            can_adopt = state["mix"]["adopted"] and self.has_second_opinion()
            self.training.mix.load_state_dict(state["mix"], self.validation.mix if can_adopt else None)
        for remedy in self.training.mix.remedies:
            warn(f"The resumed run keeps {remedy}. To lift that, resume with --lift_remedies true.")

    def _setting(self) -> dict[str, int]:
        """Checksums of what the scores depend on, but for the policy and the rewards' code."""
        training, validation = self.training, self.validation
        some = self.val_batches.prompts[:: len(self.val_batches.prompts) // 256 + 1]
        parts = {
            "rewards": training.mix.configured,
            "prompts": (self.train_batches.checksum, self.train_batches.digest, _described(training)),
            "validation": (
                [(prompt.content, prompt.ground_truth) for prompt in some],
                _described(validation),
                validation.mix.configured,
            ),
        }
        texts = {name: ascii(part).replace("TopKTopP(", "Truncation(") for name, part in parts.items()}  # as stored
        return {name: zlib.crc32(text.encode()) for name, text in texts.items()}


def _described(config: RolloutConfig) -> tuple[Any, ...]:
    sampling = config.sampling
    return sampling.max_new_tokens, sampling.stop_strings, sampling.temperature, sampling.truncation


def _can_score(mix: RewardMix, prompts: Sequence[Prompt]) -> bool:
    try:
        mix.check(prompts)
    except UsageError:
        return False
    return True


def _attempts(responses: Sequence[Response], scores: Sequence[Scores]) -> Attempts:
    samples = [response.sample for response in responses]
    surprise = -sum(sum(response.logprobs) for response in responses)
    tokens = sum(sum(sample.own_tokens) for sample in samples)
    return Attempts(list(map(Scored, samples, scores)), surprise / max(tokens, 1))
