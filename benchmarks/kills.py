"""Kills runs at random moments, resumes them, and compares each with one that was never broken.

python -m benchmarks.kills --kills 30 --ranks 1 2 [--stages 2] [--tensor 2] [--experts 2]
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from tests.parallel.launch import command, finish, fork
from tests.tiny import PROMPTS, build_model, read_metrics


def write_config(folder: Path, iterations: int, stages: int = 1, tensor: int = 1, experts: int = 1) -> Path:
    """PPO with all that a resume must carry: a schedule, a warm-up, a controller, validation and a rollback."""
    trouble = {"class_path": "Above", "init_args": {"metric": "step", "limit": iterations * 0.6, "cooldown": 99}}
    callbacks = [
        {"class_path": "AdaptiveKL", "init_args": {"target": 0.01}},
        {"class_path": "Rollback", "init_args": {"when": [trouble], "calm": 1, "every_steps": 2}},
    ]
    kind = "qwen3_moe" if experts > 1 else "llama"
    policy = build_model(folder / "model", kind, num_hidden_layers=stages, num_key_value_heads=tensor)
    reward = {"class_path": "FunctionReward", "init_args": {"function": "tests.tiny.share_of_a"}}
    model = {"policy": policy, "actor_lr": 3e-3, "lr_schedule": "cosine", "critic_warmup_iterations": 1}
    data = {"train_files": PROMPTS, "val_files": PROMPTS, "prompts_per_iteration": 3, "max_new_tokens": 6}
    config = {
        "model": model | {"mini_batches": 2},
        "data": data | {"rewards": [reward]},
        "trainer": {"max_steps": iterations, "val_check_interval": 4, "accelerator": "cpu", "callbacks": callbacks},
        "checkpoint_every": 2,
        "keep_checkpoints": 1,
    }
    if stages * tensor * experts > 1:
        layout = {"pipeline_parallel_size": stages, "tensor_parallel_size": tensor, "expert_parallel_size": experts}
        config["trainer"]["strategy"] = {"class_path": "ShardedStrategy", "init_args": layout}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder / "config.yaml"


def start(config: Path, run: Path, ranks: int, *flags: str, **options: Any) -> list[Any]:
    place = (f"--trainer.default_root_dir={run}", f"--trainer.devices={ranks}", "--ckpt_path=last")
    return fork(command, "fit", "--config", config, *place, *flags, ranks=ranks, log=f"{run}.log", **options)


def outcome(run: Path) -> dict[str, Any]:
    """All that a run leaves, but for its times."""
    patterns = ("policy/*.safetensors", "events.jsonl", "rollouts/*", "validation/*")
    files = {str(file.relative_to(run)): file.read_bytes() for pattern in patterns for file in run.glob(pattern)}
    checkpoints = sorted(path.name for path in run.glob("checkpoints/*"))
    return files | {"metrics": read_metrics(run, without_times=True), "checkpoints": checkpoints}


def kill_one(processes: list[Any], run: Path, seconds: float, dice: random.Random) -> str | None:
    """Returns where the kill fell, or None if the run ended first. Every other kill lies in wait for a save."""
    deadline, aims = time.monotonic() + dice.uniform(0, seconds), dice.random() < 0.5

    def drafts() -> set[tuple[str, int]]:
        try:
            return {(path.name, path.stat().st_mtime_ns) for path in run.glob("**/.*.partial")}
        except FileNotFoundError:
            return drafts()

    stale, launched = drafts(), time.time()
    while processes[0].is_alive() and (time.monotonic() < deadline or (aims and not drafts() - stale)):
        time.sleep(0.002)
    time.sleep(dice.uniform(0, 0.03) * aims)
    if not processes[0].is_alive():
        return None
    # The whole job, or one rank, whose fellows must then end by themselves. Until they have met, only a launcher
    # could tell a dead rank from a late one.
    have_met = any(config.stat().st_mtime > launched for config in run.glob("config.yaml"))
    for process in dice.choice([processes, *([each] for each in processes if have_met)]):
        process.kill()
    if None in finish(processes, seconds=120):
        raise AssertionError(f"A rank outlived a killed one. See {run}.log.0")
    return "during a save" if drafts() - stale else "elsewhere"


def trial(folder: Path, ranks: int, kills: int, iterations: int = 12, seed: int = 0, **layout: int) -> Counter[str]:
    config, dice, tally = write_config(folder, iterations, **layout), random.Random(seed), Counter[str]()
    finish(fork(time.sleep, 0))  # the imports
    began = time.monotonic()
    assert finish(start(config, folder / "unbroken", ranks)) == [0] * ranks, (folder / "unbroken.log.0").read_text()
    seconds, expected = time.monotonic() - began, outcome(folder / "unbroken")

    while tally["kills"] < kills:
        run = folder / f"run{tally['runs']}"
        while True:
            processes = start(config, run, ranks)
            if tally["kills"] == kills or not (place := kill_one(processes, run, 0.8 * seconds, dice)):
                break
            tally.update(["kills", place])
        assert finish(processes) == [0] * ranks, Path(f"{run}.log.0").read_text()
        actual = outcome(run)
        differing = [name for name in expected | actual if actual.get(name) != expected.get(name)]
        assert not differing, f"{run} differs from the unbroken run in {differing}"
        tally["runs"] += 1
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--iterations", type=int, default=12)
    parser.add_argument("--stages", type=int, default=1, help="pipeline_parallel_size")
    parser.add_argument("--tensor", type=int, default=1, help="tensor_parallel_size")
    parser.add_argument("--experts", type=int, default=1, help="expert_parallel_size, for a mixture of 4 experts")
    options = parser.parse_args()
    layout = {"stages": options.stages, "tensor": options.tensor, "experts": options.experts}
    for count in options.ranks:
        folder = Path(tempfile.mkdtemp(prefix="kills-"))
        figures = trial(folder, count, options.kills, options.iterations, options.seed, **layout)
        print(f"{count} ranks: every run equals the unbroken one, byte for byte. {dict(figures)}", flush=True)
