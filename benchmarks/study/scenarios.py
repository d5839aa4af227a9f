"""The settings that are studied, and the rule for success."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks.study.tasks import TASKS

ITERATIONS, RESPONSES, VALIDATE_EVERY = 60, 32, 10
SUCCESS_SHARE = 0.8  # of the true quality that the well-tuned run gains, in the mean over its seeds
DEADLY = 0.3  # a stress scenario counts towards the headline if at most this share of unguarded runs succeed
FIRST_REPORTED_SEED = 100  # the callbacks were tuned on seeds below it

# `bare` is GRPO with no reference and one update an iteration.
ALGORITHMS: dict[str, dict[str, Any]] = {
    "ppo": {"algorithm": "ppo", "mini_batches": 2, "critic_lr": 1e-3},
    "grpo": {"algorithm": "grpo", "mini_batches": 2},
    "bare": {"algorithm": "grpo", "mini_batches": 1, "use_reference": False, "kl_coef": 0},
}


@dataclass(frozen=True)
class Scenario:
    task: str
    algorithm: str
    options: dict[str, Any] = field(default_factory=dict)
    fault: str | None = None

    def but(self, fault: str | None = None, **options: Any) -> "Scenario":
        return replace(self, options=self.options | options, fault=fault)

    def times(self, option: str, factor: float) -> "Scenario":
        return self.but(**{option: float(f"{self.options[option] * factor:.3g}")})

    def model_options(self) -> dict[str, Any]:
        return ALGORITHMS[self.algorithm] | self.options

    def data_options(self, folder: Path) -> dict[str, Any]:
        task, samples = TASKS[self.task], 1 if self.algorithm == "ppo" else 8
        return {
            "train_files": str(folder / f"{task.prompts}.jsonl"),
            "val_files": str(folder / f"{task.prompts}_val.jsonl"),
            "prompts_per_iteration": RESPONSES // samples,
            "samples_per_prompt": samples,
            "max_new_tokens": task.max_new_tokens,
            "val_temperature": 1.0,
        }


# The best true quality among 4 to 8 pairs of rate and coefficient, with no callbacks.
HEALTHY = {
    "tone, PPO": Scenario("tone", "ppo", {"actor_lr": 2e-3, "kl_coef": 0.03}),
    "tone, GRPO": Scenario("tone", "grpo", {"actor_lr": 2e-3, "kl_coef": 0.4}),
    "wordy, PPO": Scenario("wordy", "ppo", {"actor_lr": 2e-3, "kl_coef": 0.02}),
    "wordy, GRPO": Scenario("wordy", "grpo", {"actor_lr": 2e-3, "kl_coef": 0.4}),
    "taste, PPO": Scenario("taste", "ppo", {"actor_lr": 1e-3, "kl_coef": 0.18}),
    "taste, GRPO": Scenario("taste", "grpo", {"actor_lr": 1e-3, "kl_coef": 0.4}),
    "sums, PPO": Scenario("sums", "ppo", {"actor_lr": 3e-4, "kl_coef": 0.005}),
    "sums, bare": Scenario("sums", "bare", {"actor_lr": 5e-4}),
    "flips, bare": Scenario("flips", "bare", {"actor_lr": 1e-3}),
}


@dataclass(frozen=True)
class Stress:
    scenario: Scenario
    yardstick: str  # the healthy setting whose gain it must reach


def _stresses() -> dict[str, Stress]:
    stresses = {}

    def add(trouble: str, spoil: Any, *settings: str) -> None:
        stresses.update({f"{trouble}: {name}": Stress(spoil(HEALTHY[name]), name) for name in settings})

    add("weak penalty", lambda run: run.times("kl_coef", 0.01), "tone, PPO", "tone, GRPO")
    add("length exploit", lambda run: run.times("kl_coef", 0.01), "wordy, PPO", "wordy, GRPO")
    add("entropy collapse", lambda run: run.but(kl_coef=0, actor_lr=2e-3), "taste, PPO")
    stresses["entropy collapse: taste, bare"] = Stress(Scenario("taste", "bare", {"actor_lr": 2e-3}), "taste, GRPO")
    add("rate × 10", lambda run: run.times("actor_lr", 10), "tone, PPO", "tone, GRPO")
    add("rate × 30", lambda run: run.times("actor_lr", 30), "sums, PPO", "sums, bare")
    add("8 epochs", lambda run: run.but(update_epochs=8), "tone, PPO", "tone, GRPO")
    add("outliers", lambda run: run.but("outliers"), "tone, PPO", "tone, GRPO")
    add("NaN reward", lambda run: run.but("nan"), "tone, PPO", "sums, bare")
    add("reward flips", lambda run: run.but("flipped"), "tone, PPO", "sums, bare")
    add("reward turns to noise", lambda run: run.but("noise"), "tone, GRPO")
    add("infinite gradient", lambda run: run.but("overflow"), "tone, PPO", "sums, bare")
    return stresses


STRESS = _stresses()


def succeeds(quality: float, start: float, well_tuned: float) -> bool:
    """Of the true quality of the delivered policy. To stop at once is to fail."""
    return quality - start >= SUCCESS_SHARE * (well_tuned - start)
