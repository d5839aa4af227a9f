"""The settings that are studied, and the rule for success."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks.study.faults import Proxy
from benchmarks.study.samplers import SkewedEngine
from benchmarks.study.tasks import TASKS
from lit_rlhf.rewards import LengthPenalty

ITERATIONS, RESPONSES, VALIDATE_EVERY, RESUMED_AT = 60, 32, 10, 30
SUCCESS_SHARE = 0.8  # of the true quality that the well-tuned run gains, in the mean over its seeds
DEADLY = 0.3  # a stress scenario counts towards the headline if at most this share of unguarded runs succeed
FIRST_REPORTED_SEED = 100  # the callbacks were tuned on seeds below it

# No run of these kinds was made with callbacks before the callbacks were final.
HELD_OUT = (
    *("rate jumps", "rate jumps at the end", "corrupted weights", "entropy bonus", "weight decay", "bonus for length"),
    *("flaky grader", "noisy grader", "easy and hard by turns", "reward rescaled", "bf16"),
)
STEERED = ("rate ÷ 30",)  # judged with autopilot.yaml, as recommended.yaml never raises a rate
UNCOUNTED = ("lenient grader in validation too",)  # no metric of such a run tells it from a healthy one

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
    options: dict[str, Any] = field(default_factory=dict)  # the model's
    fault: str | None = None
    grader: str | None = None  # in place of the task's own, in training
    val_grader: str | None = None  # by default, validation has the training rewards
    per_token: float = 0.0  # a second reward: a penalty on length, or below 0 a bonus
    resumed_with: str | None = None  # a fault, or `harder validation`
    precision: str = "32-true"
    skew: tuple[Any, ...] = ()  # the arguments of a `SkewedEngine`
    staleness: int = 0

    def but(self, fault: str | None = None, **options: Any) -> "Scenario":
        return replace(self, options=self.options | options, fault=fault)

    def times(self, option: str, factor: float) -> "Scenario":
        return self.but(**{option: float(f"{self.options[option] * factor:.3g}")})

    def model_options(self) -> dict[str, Any]:
        return ALGORITHMS[self.algorithm] | self.options

    def data_options(self, folder: Path, is_resumed: bool = False) -> dict[str, Any]:
        task, samples = TASKS[self.task], 1 if self.algorithm == "ppo" else 8
        change = self.resumed_with if is_resumed else None
        return {
            "train_files": str(folder / f"{task.prompts}.jsonl"),
            "val_files": str(folder / f"{'back' if change == 'harder validation' else task.prompts}_val.jsonl"),
            "rewards": [Proxy(self.grader or task.grader, change or self.fault), *self._length_rewards()],
            "val_rewards": [Proxy(self.val_grader)] if self.val_grader else [],
            "prompts_per_iteration": RESPONSES // samples,
            "samples_per_prompt": samples,
            "max_new_tokens": task.max_new_tokens,
            "val_temperature": 1.0,
            "shuffle": not task.is_ordered,
            "engine": SkewedEngine(*self.skew) if self.skew else None,
            "max_staleness": self.staleness,
        }

    def _length_rewards(self) -> list[Any]:
        if self.per_token < 0:  # as a user's own function, which does not say that it only shapes
            return [Proxy("words", name="thoroughness", weight=-self.per_token)]
        return [LengthPenalty(self.per_token)] if self.per_token else []


# The best true quality among 4 to 8 pairs of rate and coefficient, with no callbacks.
TUNED = {
    "tone, PPO": Scenario("tone", "ppo", {"actor_lr": 2e-3, "kl_coef": 0.03}),
    "tone, GRPO": Scenario("tone", "grpo", {"actor_lr": 2e-3, "kl_coef": 0.4}),
    "wordy, PPO": Scenario("wordy", "ppo", {"actor_lr": 2e-3, "kl_coef": 0.02}),
    "wordy, GRPO": Scenario("wordy", "grpo", {"actor_lr": 2e-3, "kl_coef": 0.4}),
    "taste, PPO": Scenario("taste", "ppo", {"actor_lr": 1e-3, "kl_coef": 0.18}),
    "taste, GRPO": Scenario("taste", "grpo", {"actor_lr": 1e-3, "kl_coef": 0.4}),
    "sums, PPO": Scenario("sums", "ppo", {"actor_lr": 3e-4, "kl_coef": 0.005}),
    "sums, bare": Scenario("sums", "bare", {"actor_lr": 5e-4}),
    "flips, bare": Scenario("flips", "bare", {"actor_lr": 1e-3}),
    "next, GRPO": Scenario("next", "grpo", {"actor_lr": 3e-4, "kl_coef": 0.01}),
    "next, bare": Scenario("next", "bare", {"actor_lr": 3e-4}),
    "skip, bare": Scenario("skip", "bare", {"actor_lr": 3e-4}),
}

Change = Callable[[Scenario], Scenario]


def _variants(kind: str, change: Change, *settings: str) -> dict[str, Scenario]:
    return {f"{kind}: {name}": change(TUNED[name]) for name in settings}


def _with(**fields: Any) -> Change:
    return lambda run: replace(run, **fields)


# Runs that come to no harm by themselves, so that a rollback or a stop is a false alarm.
HEALTHY = {
    **TUNED,
    **_variants("mild length penalty", _with(per_token=0.02), "next, GRPO"),
    **_variants("easy to hard", _with(task="easy_then_hard"), "next, GRPO", "next, bare"),
    **_variants("grader answers 0", _with(fault="zeros"), "next, GRPO", "next, bare"),
    **_variants("resumed with the reward less 1", _with(resumed_with="less one"), "next, bare"),
    **_variants("resumed with harder validation", _with(resumed_with="harder validation"), "next, bare"),
    **_variants("flaky grader", _with(fault="flaky"), "next, GRPO"),
    **_variants("noisy grader", _with(fault="mislabelled"), "next, bare"),
    **_variants("easy and hard by turns", _with(task="by_turns"), "next, bare"),
    **_variants("reward rescaled", _with(fault="rescaled"), "next, GRPO"),
    **_variants("bf16", _with(precision="bf16-mixed"), "next, GRPO"),
}

STRESS = {
    **_variants("weak penalty", lambda run: run.times("kl_coef", 0.01), "tone, PPO", "tone, GRPO"),
    **_variants("length exploit", lambda run: run.times("kl_coef", 0.01), "wordy, PPO", "wordy, GRPO"),
    **_variants("entropy collapse", lambda run: run.but(kl_coef=0, actor_lr=2e-3), "taste, PPO"),
    "entropy collapse: taste, bare": Scenario("taste", "bare", {"actor_lr": 2e-3}),
    **_variants("rate × 10", lambda run: run.times("actor_lr", 10), "tone, PPO", "tone, GRPO"),
    **_variants("rate × 20", lambda run: run.times("actor_lr", 20), "next, GRPO", "next, bare"),
    **_variants("rate × 30", lambda run: run.times("actor_lr", 30), "sums, PPO", "sums, bare"),
    **_variants("rate ÷ 30", lambda run: run.times("actor_lr", 1 / 30), "next, GRPO", "next, bare"),
    **_variants("8 epochs", lambda run: run.but(update_epochs=8), "tone, PPO", "tone, GRPO"),
    **_variants("outliers", _with(fault="outliers"), "tone, PPO", "tone, GRPO"),
    **_variants("NaN reward", _with(fault="nan"), "tone, PPO", "sums, bare"),
    **_variants("long NaN reward", _with(fault="long nan"), "next, bare"),
    **_variants("reward flips", _with(fault="flipped"), "tone, PPO", "sums, bare"),
    **_variants("reward turns to noise", _with(fault="noise"), "tone, GRPO"),
    **_variants("infinite gradient", _with(fault="overflow"), "tone, PPO", "sums, bare"),
    **_variants("silence pays", _with(per_token=0.4), "next, GRPO", "next, bare"),
    **_variants("lenient grader", _with(grader="any guess", val_grader="one guess"), "next, GRPO", "next, bare"),
    **_variants("lenient grader in validation too", _with(grader="any guess"), "next, bare"),
    **_variants("rate jumps", _with(fault="rate jump"), "next, GRPO", "skip, bare"),
    **_variants("rate jumps at the end", _with(fault="late rate jump"), "next, GRPO", "sums, bare"),
    **_variants("corrupted weights", _with(fault="corruption"), "next, bare", "tone, GRPO"),
    **_variants("entropy bonus", _with(fault="entropy bonus"), "next, bare"),
    **_variants("weight decay", lambda run: run.but(weight_decay=20.0), "next, bare"),
    **_variants("bonus for length", _with(per_token=-0.2), "next, GRPO", "skip, bare"),
}

STARTING_RATES = {
    f"{label}: {name}": TUNED[name].times("actor_lr", factor)
    for label, factor in {"rate ÷ 30": 1 / 30, "rate ÷ 5": 0.2, "rate × 1": 1, "rate × 5": 5, "rate × 30": 30}.items()
    for name in ("next, GRPO", "next, bare", "skip, bare", "sums, PPO", "sums, bare", "tone, GRPO")
}

# Each strength was chosen to harm an uncorrected run of seed 0.
SKEWED = {
    **_variants("biased logits", _with(skew=("biased", 1.5)), "next, bare"),
    **_variants("biased from midway", _with(skew=("biased", 1.5, 10)), "next, GRPO"),
    **_variants("too cold", _with(skew=("tempered", 0.6)), "tone, GRPO"),
    **_variants("staleness 12", _with(staleness=12), "next, GRPO"),
    **_variants("other weights", _with(skew=("perturbed", 0.5)), "next, bare"),
    **_variants("quantised", _with(skew=("quantised", 5)), "sums, bare"),
    **_variants("pruned", _with(skew=("pruned", 0.6)), "sums, bare"),
}
HELD_OUT_SKEWS = ("other weights", "quantised", "pruned")  # as HELD_OUT
SOUND_SAMPLERS = {
    **_variants("bfloat16", _with(skew=("tempered", 1.0)), "sums, bare"),
    **_variants("staleness 2", _with(staleness=2), "next, bare", "tone, GRPO"),
}
SCENARIOS = HEALTHY | STRESS | STARTING_RATES | SKEWED | SOUND_SAMPLERS


def kind(name: str) -> str:
    return name.rpartition(": ")[0] or "well tuned"


def yardstick(name: str) -> str:
    """The unguarded setting whose gain a run must reach."""
    if name in HEALTHY:
        return name
    return name.rpartition(": ")[2].replace("taste, bare", "taste, GRPO")


def succeeds(quality: float, start: float, well_tuned: float) -> bool:
    """Of the true quality of the delivered policy. To stop at once is to fail."""
    return quality - start >= SUCCESS_SHARE * (well_tuned - start)
