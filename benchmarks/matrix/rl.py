"""The features of RL."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from benchmarks.matrix.bench import SAVED_AT, Bench, Outcome
from benchmarks.matrix.levels import SHARED_FEATURES, SHARED_REFUSALS, at, callbacks, instance, preset
from benchmarks.matrix.pairs import Case, Matrix
from lit_rlhf.algorithms.presets import ALGORITHMS
from tests.engines.server import KEY_VARIABLE
from tests.tiny import PROMPTS

SERVED, STALE = ("server", "overlap"), ("overlap", "stale_torch")


def engine(name: str, **arguments: Any) -> dict[str, Any]:
    return {"data": {"engine": instance(name, **arguments)}}


FEATURES: dict[str, dict[str, dict[str, Any]]] = {
    "algorithm": {name: {"model": {"algorithm": name}} for name in ALGORITHMS},
    **SHARED_FEATURES,
    "engine": {
        "torch": engine("TorchEngine"),
        "stale_torch": {"data": {"engine": instance("TorchEngine"), "max_staleness": 2}},
        "vllm": engine("VLLMEngine"),
        "split_vllm": engine("VLLMEngine", tensor_parallel_size=2),
        "server": engine("VLLMServerEngine", api_key_env=KEY_VARIABLE),
        "overlap": engine("VLLMServerEngine", api_key_env=KEY_VARIABLE, overlap=True),
    },
    "callbacks": {
        "none": {},
        **{name: preset(name) for name in ("recommended", "conservative", "three_phase")},
        # In these two, every callback acts. Each rollback comes after the resume, and goes back to before it.
        "steering": callbacks(
            instance("AdaptiveKL", target=1e-3),
            instance("DualClip", bound=1.01, when=at(1)),
            instance("EntropyBonus", when=at(1)),
            instance("GradientGuard", limit=1e-3),
            instance("Leash", when=at(2)),
            instance("LRBackoff", when=at(2)),
            instance("ScaleKL", when=at(2), factor=2.0),
            instance("StepBrake", when=[instance("Above", metric="response/count", limit=0, start=0.7)]),
            instance("Rollback", when=at(3), calm=1, every_steps=1, storage="disk"),
        ),
        "resetting": callbacks(
            instance("KLSchedule", phases=[[0.0, 0.1], [0.5, 0.2]]),
            instance("ReferenceReset", every=2),
            instance("Rollback", when=at(3), calm=1, every_steps=1, storage="memory"),
            instance("EarlyStop", when=at(4)),
        ),
    },
    "sampling": {
        "plain": {},
        "top_p": {"data": {"top_p": 0.9}},
        "turns": {"data": {"rollout_function": f"{__name__}.with_tool"}},
        "environment": {"data": {"environment": f"{__name__}.Counter", "tool_call_format": "hermes"}},
        "resampled": {"data": {"resample_flat_groups": 1, "normalize_scores": True}},
        "difficulty": {"data": {"draw_by_difficulty": True}},
    },
    "correction": {
        "tis": {},
        "sequence_tis": {"model": {"importance_level": "sequence", "off_policy_threshold": 0.5}},
        "masked": {"model": {"importance_bounds": [0.5, 5], "max_response_kl": 0.5}},
    },
    "kl": {
        "usual": {},
        "exact": {"model": {"kl_in": "loss", "kl_estimator": "exact", "kl_coef": 0.05}},
        "no_reference": {"model": {"use_reference": False}},
    },
    "teacher": {"no_teacher": {}, "teacher": {"model": {"teacher_coef": 0.5}}},  # the policy's own start
}
REFUSED: list[tuple[Case, str]] = [
    *SHARED_REFUSALS,
    ({"engine": "split_vllm", "ranks": "one"}, "tensor_parallel_size"),
    ({"callbacks": "resetting", "weights": "lora"}, "lora_rank"),
    *(
        ({"callbacks": stack, "kl": "no_reference"}, "use_reference")
        for stack in ("conservative", "three_phase", "steering", "resetting")
    ),
]


def parity(response: str) -> float:
    """A reward under which some groups are flat, and few batches."""
    return len(set(response)) % 2


async def with_tool(episode: Any) -> None:
    await episode.generate(max_new_tokens=2)
    episode.add("k")
    await episode.generate()


class Counter:
    """A random policy writes no call, so it is `with_tool` that puts a tool's tokens into a response."""

    def reset(self, **row: Any) -> None:
        self.count = 0

    def up(self) -> int:
        """Adds one."""
        self.count += 1
        return self.count

    def get_reward(self) -> float:
        return self.count


@dataclass(frozen=True)
class RLBench(Bench):
    matrix = Matrix(FEATURES, REFUSED)
    server_urls: Mapping[str, str] = field(default_factory=dict)  # by model

    def base_config(self, case: Case) -> dict[str, Any]:
        policy = self.policies[case["model"]]
        rows = f"{policy}/rows.jsonl" if case["model"] == "images" else PROMPTS
        batch = {"prompts_per_iteration": 3, "samples_per_prompt": 3, "max_new_tokens": 6, "temperature": 0.8}
        rewards = [instance("FunctionReward", function=f"{__name__}.parity")]
        return {
            "model": {"policy": policy, "actor_lr": 3e-4, "teacher": policy if case["teacher"] == "teacher" else None},
            "data": {"train_files": rows, "val_files": rows, "rewards": rewards} | batch,
        }

    def flags(self, case: Case) -> list[str]:
        return [f"--data.engine.urls={self.server_urls[case['model']]}"] if case["engine"] in SERVED else []

    def resized(self, case: Case) -> str:
        if case["engine"] == "split_vllm":  # which needs two ranks
            return "tensor" if case["ranks"] == "fsdp" else "fsdp"
        return super().resized(case)

    def repeatable_metrics(self, case: Case, names: set[str]) -> set[str]:
        if case["engine"] in STALE:  # what was sampled ahead is sampled again, from newer weights
            return set()
        return super().repeatable_metrics(case, names)

    def rounds_alike(self, case: Case) -> bool:
        """vLLM's last digits depend on which requests arrive together."""
        is_streamed = case["sampling"] in ("turns", "environment") and case["engine"] != "torch"
        return case["engine"] != "server" and not is_streamed

    def check_outcome(self, case: Case, outcome: Outcome) -> None:
        trained = [row for row in outcome.rows if row["step"]]
        is_resumed = trained[0]["step"] > SAVED_AT
        assert is_resumed or max(row.get("kl/step", 0) for row in trained) > 0, "it learnt nothing"
        rounding = 1e-7 if case["precision"] == "32-true" else 1e-2
        for row in trained:
            if row.get("sampling/staleness"):  # one token that changes its experts can pass the limit
                assert row["kl/engine"] < row["kl/engine_limit"] or not row["kl/step"], "it was not skipped"
            else:
                assert row["kl/engine"] < rounding
