"""Runs `lit-rlhf fit` on tiny models until each pair of features has met: python -m benchmarks.matrix FOLDER

A pair works, or is refused at the start by name. It needs vLLM, and goes on where it was stopped.
"""

import argparse
import itertools
import math
import random
import shutil
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import yaml
from safetensors.torch import load_file

from lit_rlhf.algorithms.presets import ALGORITHMS
from lit_rlhf.events import Event
from tests.engines.server import KEY_VARIABLE, serve
from tests.images.vlms import build_vlm, mixed_rows
from tests.parallel.launch import command, finish, fork
from tests.tiny import PROMPTS, ROOT, build_model, read_jsonl, read_metrics, write_jsonl

Case = Mapping[str, str]  # a level for each feature
Pair = frozenset[tuple[str, str]]
ITERATIONS, SAVED_AT = 4, 2
_IMAGE_FLAGS = ["--enable-scale-out", "--no-mm-device-do-normalize"]


def instance(name: str, **arguments: Any) -> dict[str, Any]:
    return {"class_path": name, "init_args": arguments}


def at(step: int) -> list[dict[str, Any]]:
    return [instance("Above", metric="step", limit=step - 0.5, cooldown=99)]


def engine(name: str, **arguments: Any) -> dict[str, Any]:
    return {"data": {"engine": instance(name, **arguments)}}


def two_ranks(**layout: Any) -> dict[str, Any]:
    return {"trainer": {"devices": 2, "strategy": instance("ShardedStrategy", **layout)}}


def callbacks(*stack: dict[str, Any]) -> dict[str, Any]:
    return {"trainer": {"callbacks+": list(stack)}}


def preset(name: str) -> dict[str, Any]:
    return yaml.safe_load((ROOT / f"callbacks/{name}.yaml").read_text())


# For each feature, the config of each of its levels. The first is the plainest.
FEATURES: dict[str, dict[str, dict[str, Any]]] = {
    "algorithm": {name: {"model": {"algorithm": name}} for name in ALGORITHMS},
    "model": {"dense": {}, "mixture": {}, "images": {}},
    "engine": {
        "torch": engine("TorchEngine"),
        "vllm": engine("VLLMEngine"),
        "split_vllm": engine("VLLMEngine", tensor_parallel_size=2),
        "server": engine("VLLMServerEngine", api_key_env=KEY_VARIABLE),
        "overlap": engine("VLLMServerEngine", api_key_env=KEY_VARIABLE, overlap=True),
    },
    "ranks": {
        "one": {},
        "fsdp": two_ranks(),
        "tensor": two_ranks(tensor_parallel_size=2),
        "sequence": two_ranks(sequence_parallel_size=2),
        "pipeline": two_ranks(pipeline_parallel_size=2),
        "experts": two_ranks(expert_parallel_size=2),
        "offload": two_ranks(cpu_offload=True),
    },
    "weights": {"whole": {}, "lora": {"model": {"lora_rank": 2}}},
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
    "resume": {"never": {}, "in_place": {}, "resized": {}},
    "precision": {name: {"trainer": {"precision": name}} for name in ("32-true", "bf16-mixed", "bf16-true")},
    "sampling": {
        "plain": {},
        "top_p": {"data": {"top_p": 0.9}},
        "turns": {"data": {"rollout_function": "benchmarks.matrix.with_tool"}},
        "resampled": {"data": {"resample_flat_groups": 1, "normalize_scores": True}},
    },
    "kl": {
        "usual": {},
        "exact": {"model": {"kl_in": "loss", "kl_estimator": "exact", "kl_coef": 0.05}},
        "no_reference": {"model": {"use_reference": False}},
    },
    "teacher": {"no_teacher": {}, "teacher": {"model": {"teacher_coef": 0.5}}},  # the policy's own start
    "memory": {"ample": {}, "tight": {"model": {"micro_batch_tokens": 24, "gradient_checkpointing": True}}},
}
PLAINEST = {feature: next(iter(levels)) for feature, levels in FEATURES.items()}

# The levels that cannot meet, and what the error must name.
REFUSED: list[tuple[Case, str]] = [
    ({"precision": "bf16-true"}, "trainer.precision"),
    ({"engine": "split_vllm", "ranks": "one"}, "tensor_parallel_size"),
    *(({"ranks": "experts", "model": model}, "expert_parallel_size") for model in ("dense", "images")),
    *(({"ranks": split, "model": "images"}, f"{split}_parallel_size") for split in ("sequence", "pipeline")),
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


def is_refused(case: Case) -> bool:
    return any(levels.items() <= case.items() for levels, _ in REFUSED)


def pairs(case: Case) -> set[Pair]:
    return set(map(frozenset, itertools.combinations(case.items(), 2)))


def working_cases(seed: int, features: Mapping[str, Any] = FEATURES) -> Iterator[Case]:
    """Few cases that hold every pair which is not refused. Each takes, level by level, the most pairs still unmet."""
    dice, levels = random.Random(seed), [(feature, level) for feature in features for level in features[feature]]
    couples = (dict(couple) for couple in itertools.combinations(levels, 2))
    unmet = {frozenset(couple.items()) for couple in couples if len(couple) == 2 and not is_refused(couple)}
    while unmet:
        case = dict(dice.choice(sorted(map(sorted, unmet))))
        for feature in dice.sample(list(features), len(features)):
            shuffled = dice.sample(list(features[feature]), len(features[feature]))
            options = [{feature: level} | case for level in shuffled]
            case = max((each for each in options if not is_refused(each)), key=lambda each: len(pairs(each) & unmet))
        unmet -= pairs(case)
        yield PLAINEST | case


def build_policies(folder: Path) -> dict[str, str]:
    """For each level of `model`, one that vLLM can run and two ranks can split. The last has its rows beside it."""
    shape = {"hidden_size": 64, "head_dim": 32, "num_key_value_heads": 2, "max_position_embeddings": 128}
    policies = {
        "dense": build_model(folder / "dense", "llama", num_hidden_layers=2, **shape),
        "mixture": build_model(folder / "mixture", "qwen3_moe", moe_intermediate_size=32, **shape),
        "images": build_vlm(folder / "images", "idefics3", num_key_value_heads=2),
    }
    write_jsonl(folder / "images/rows.jsonl", mixed_rows(folder / "images"))
    return policies


@dataclass(frozen=True)
class Bench:
    policies: Mapping[str, str]
    server_urls: Mapping[str, str] = field(default_factory=dict)  # also by model

    def check_works(self, case: Case, folder: Path) -> None:
        unbroken = self._finished(case, folder / "unbroken")
        assert max(row.get("kl/step", 0) for row in unbroken.rows) > 0, "it learnt nothing"
        start = load_file(f"{self.policies[case['model']]}/model.safetensors")
        assert unbroken.weights.keys() == start.keys()
        assert all(weight.dtype == torch.float32 and weight.isfinite().all() for weight in unbroken.weights.values())
        restored = [Event(**event).restored_step for event in unbroken.events if event["step"] == ITERATIONS]
        assert all(torch.equal(weight, start[name]) for name, weight in unbroken.weights.items()) == (0 in restored)
        stack = FEATURES["callbacks"][case["callbacks"]]
        if case["callbacks"] in ("steering", "resetting"):
            silent = {each["class_path"] for each in stack["trainer"]["callbacks+"]}
            assert not (silent := silent - {event["callback"] for event in unbroken.events}), f"{silent} never acted"
        if case["resume"] != "never":
            self._check_resume(case, folder, unbroken)

    def check_refused(self, levels: Case, name: str, folder: Path) -> None:
        codes, log = self._fit(PLAINEST | levels, folder / "run")
        assert 0 not in codes and None not in codes and "Traceback" not in log, log[-3000:]
        assert name in log.strip().splitlines()[-1], log[-3000:]
        assert not list(folder.glob("run/rollouts/*")), "it was refused only after an iteration"

    def _check_resume(self, case: Case, folder: Path, unbroken: "Outcome") -> None:
        if case["resume"] == "resized":
            alone = "one" if case["engine"] != "split_vllm" and case["ranks"] != "one" else None
            case = {**case, "ranks": alone or ("tensor" if case["ranks"] == "fsdp" else "fsdp")}
        checkpoint = folder / f"unbroken/checkpoints/step_{SAVED_AT:06}"
        resumed = self._finished(case, folder / "resumed", f"--ckpt_path={checkpoint}")
        rest = [row for row in unbroken.rows if row["step"] > SAVED_AT]
        assert [row["step"] for row in resumed.rows] == [row["step"] for row in rest]
        if case["engine"] == "overlap":  # the batch that was sampled ahead is sampled again, from newer weights
            return
        if case["engine"] == "server":  # its last digits depend on which requests arrive together
            for row in resumed.rows + rest:
                del row["kl/engine"]
        for row in resumed.rows + rest if case["resume"] == "resized" else ():
            row.pop("experts/max_rank_load", None)
        if case["resume"] == "in_place":
            torch.testing.assert_close(resumed.rows, rest, atol=0, rtol=0)
            assert resumed.events == [event for event in unbroken.events if event["step"] > SAVED_AT]
            torch.testing.assert_close(resumed.weights, unbroken.weights, atol=0, rtol=0)
        elif case["precision"] == "32-true":  # in bf16, another layout's rounding draws other tokens
            torch.testing.assert_close(resumed.rows[0], rest[0], atol=1e-4, rtol=1e-2)
            if not any(event["action"] == "rollback" for event in resumed.events):  # snapshots fit one layout only
                torch.testing.assert_close(resumed.weights, unbroken.weights, atol=1e-4, rtol=0)

    def _finished(self, case: Case, run: Path, *flags: str) -> "Outcome":
        codes, log = self._fit(case, run, *flags)
        assert set(codes) == {0} and "Traceback" not in log, log[-3000:]
        outcome = Outcome.of(run)
        assert outcome.rows[-1]["step"] == ITERATIONS
        assert all(math.isfinite(value) for row in outcome.rows for value in row.values())
        exact = case["precision"] == "32-true" and case["engine"] != "overlap"
        assert max(row["kl/engine"] for row in outcome.rows if row["step"]) < (1e-7 if exact else 1e-2)
        return outcome

    def _fit(self, case: Case, run: Path, *flags: str) -> tuple[list[int | None], str]:
        run.parent.mkdir(parents=True, exist_ok=True)
        arguments = [f"--trainer.default_root_dir={run}", *flags]
        configs = {"base": self._base_config(case)} | {name: FEATURES[name][level] for name, level in case.items()}
        for name, config in configs.items():
            if config:
                (file := Path(f"{run}.{name}.yaml")).write_text(yaml.safe_dump(config))
                arguments.append(f"--config={file}")
        if case["engine"] in ("server", "overlap"):
            arguments.append(f"--data.engine.urls={self.server_urls[case['model']]}")
        ranks = 1 if case["ranks"] == "one" else 2
        codes = finish(fork(command, "fit", *arguments, ranks=ranks, log=f"{run}.log"), seconds=400)
        return codes, "".join(Path(f"{run}.log.{rank}").read_text() for rank in reversed(range(ranks)))

    def _base_config(self, case: Case) -> dict[str, Any]:
        policy = self.policies[case["model"]]
        rows = f"{policy}/rows.jsonl" if case["model"] == "images" else PROMPTS
        batch = {"prompts_per_iteration": 3, "samples_per_prompt": 3, "max_new_tokens": 6, "temperature": 0.8}
        rewards = [instance("FunctionReward", function="benchmarks.matrix.parity")]
        return {
            "model": {"policy": policy, "actor_lr": 3e-4, "teacher": policy if case["teacher"] == "teacher" else None},
            "data": {"train_files": rows, "val_files": rows, "rewards": rewards} | batch,
            "trainer": {"max_steps": ITERATIONS, "val_check_interval": 2, "accelerator": "cpu"},
            "checkpoint_every": SAVED_AT,
        }


@dataclass(frozen=True)
class Outcome:
    rows: list[dict[str, float]]
    events: list[dict[str, Any]]
    weights: dict[str, torch.Tensor]

    @classmethod
    def of(cls, run: Path) -> "Outcome":
        rows = read_metrics(run, without_times=True)
        numbers = [{name: float(value) for name, value in row.items() if value} for row in rows]
        return cls(numbers, read_jsonl(run / "events.jsonl"), load_file(run / "policy/model.safetensors"))


def run_all(folder: Path, seed: int) -> int:
    """Prints a line for each case, and returns how many failed."""
    policies, failures = build_policies(folder / "policies"), 0
    with ExitStack() as servers:
        started = {name: serve(policy, folder / f"{name}.log", flags=_IMAGE_FLAGS) for name, policy in policies.items()}
        bench = Bench(policies, {name: servers.enter_context(server).url for name, server in started.items()})
        jobs = [(bench.check_refused, *each) for each in REFUSED]
        jobs += [(bench.check_works, case) for case in working_cases(seed)]
        for check, case, *name in jobs:
            place = folder / "-".join(case.values())
            if not (place / "passed").exists():
                shutil.rmtree(place, ignore_errors=True)
                try:
                    check(case, *name, place)
                except AssertionError as error:
                    print(f"FAILED {place.name}\n{''.join(traceback.format_exception(error, limit=-1))}", flush=True)
                    failures += 1
                    continue
                (place / "passed").touch()
            print("refused" if name else "works", place.name, flush=True)
    return failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    raise SystemExit(bool(run_all(options.folder.resolve(), options.seed)))
