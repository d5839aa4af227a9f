"""The time of a rollout whose tools have a long tail of latency.

    python -m benchmarks.agents.slow_tools

It uses only what commit 932dea7 offered. With that commit's `lit_rlhf` first on PYTHONPATH, and with `python -P`, it
measures the lockstep turns that came before.
"""

import asyncio
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

import lit_rlhf
from tests.tiny import Run, build_model, variety

TURNS, ITERATIONS = 8, 3
LATENCIES: dict[str, Callable[[Random], float]] = {  # seconds
    "log-normal, median 0.1 s, sigma 1": lambda dice: 0.1 * dice.lognormvariate(0, 1),
    "Pareto from 0.05 s, alpha 1.3, a time-out at 3 s": lambda dice: min(0.05 * dice.paretovariate(1.3), 3),
    "0.05 s, but 1.5 s for one call in 30": lambda dice: 1.5 if dice.random() < 1 / 30 else 0.05,
}


def measure(folder: Path, policy: str, latency: Callable[[Random], float]) -> tuple[float, float]:
    """A rollout's mean seconds, and those that its slowest episode spent in tools."""
    waits: list[float] = []

    async def play(episode: Any) -> None:
        latencies = [latency(episode.random) for _ in range(TURNS)]
        for seconds in latencies:
            await episode.generate(max_new_tokens=4)
            await asyncio.sleep(seconds)
            episode.add("k")
        await episode.generate(max_new_tokens=4)
        waits.append(sum(latencies))

    data = {"rollout_function": play, "rewards": [variety], "prompts_per_iteration": 8, "max_new_tokens": 48}
    run = Run(folder, policy, {"algorithm": "grpo"}, data, max_steps=ITERATIONS, enable_checkpointing=False)
    size = len(waits) // ITERATIONS
    return fmean(run.column("time/sampling")), fmean(max(waits[at : at + size]) for at in range(0, len(waits), size))


def main() -> None:
    warnings.simplefilter("ignore")
    print(Path(lit_rlhf.__file__).parent)
    with tempfile.TemporaryDirectory() as scratch:
        policy = build_model(Path(scratch, "policy"), "qwen3")
        for number, (name, latency) in enumerate(LATENCIES.items()):
            seconds, floor = measure(Path(scratch, str(number)), policy, latency)
            print(f"{name}: {seconds:.2f} s, of which the slowest episode's tools take {floor:.2f} s")


if __name__ == "__main__":
    main()
