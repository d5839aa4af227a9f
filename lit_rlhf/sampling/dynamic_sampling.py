"""Makes an iteration's rollout: one round of sampling or, as in DAPO, more until enough groups teach something."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from lit_rlhf.errors import UsageError, require_choice, warn
from lit_rlhf.parallel.stopwatch import Stopwatch
from lit_rlhf.prompts.batches import PromptBatch, TrainingBatches
from lit_rlhf.rollout import Rollout
from lit_rlhf.sampling.rollout_worker import Group, RolloutConfig, RolloutWorker
from lit_rlhf.sampling.shaping import Shaping


@dataclass(frozen=True)
class DynamicSampling:
    shaping: Shaping
    extra: int  # rounds at most, after the first
    judged_by: str | None  # the reward whose equal scores make a group flat; None for the total
    ignores_penalties: bool = False  # in the total, as they would leave hardly any group flat

    def check(self, samples_per_prompt: int, rewards: Collection[str]) -> None:
        if self.extra and samples_per_prompt < 2:
            raise UsageError("resample_flat_groups compares a prompt's responses. Set samples_per_prompt to 2 or more.")
        if self.judged_by is not None:
            require_choice("resample_by", self.judged_by, rewards)
            if not self.extra:
                warn("resample_by has no effect while resample_flat_groups is 0.")

    def __call__(
        self,
        first: PromptBatch,
        batches: TrainingBatches,
        worker: RolloutWorker,
        config: RolloutConfig,
        watch: Stopwatch,
        iterations_left: float,
    ) -> Rollout:
        """The place in the data moves only at the end, so that an iteration which fails midway comes again whole."""
        sampled: list[tuple[PromptBatch, list[Group]]] = []

        def sample() -> list[Group]:
            batch = batches.current(ahead=len(sampled)) if sampled else first
            count = int(min(worker.max_staleness, iterations_left))
            following = [batches.current(ahead=len(sampled) + 1 + later) for later in range(count)]
            sampled.append((batch, worker.generate(batch, config, watch, following)))
            return sampled[-1][1]

        collate = partial(worker.collate, config=config)
        groups, rounds = self._choose(sample, batches.size, collate) if self.extra else (sample(), [])
        batches.advance(len(sampled))
        if batches.difficulty:
            for batch, its_groups in sampled:
                batches.difficulty.note(batch.rows, [[each.merit for each in group.scores] for group in its_groups])
        return self.shaping(collate(groups, seed=first.seed, seconds=watch.seconds, rounds=tuple(rounds)))

    def _choose(
        self, sample: Callable[[], list[Group]], size: int, collate: Callable[[list[Group]], Rollout]
    ) -> tuple[list[Group], list[Rollout]]:
        """A full batch of groups, with flat ones only where the rounds gave too few others, and the rounds."""
        varied: list[Group] = []
        flat: list[Group] = []
        rounds: list[Rollout] = []
        while len(varied) < size and len(rounds) <= self.extra:
            groups = sample()
            rounds.append(collate(groups))
            for group, is_flat in zip(groups, self._flat_groups(rounds[-1]), strict=True):
                (flat if is_flat else varied).append(group)
        if len(varied) < size:
            warn(
                f"An iteration had too few groups with unequal scores after {len(rounds)} rounds, so flat ones fill "
                "its batch. Raise resample_flat_groups, or use prompts that the policy solves only at times."
            )
        return (varied + flat)[:size], rounds

    def _flat_groups(self, rollout: Rollout) -> list[bool]:
        total = rollout.task_scores if self.ignores_penalties and rollout.task_scores is not None else rollout.scores
        scores = self.shaping.clipped(total) if self.judged_by is None else rollout.parts[self.judged_by]
        return rollout.flat_groups(self.shaping.masked(rollout, scores))
