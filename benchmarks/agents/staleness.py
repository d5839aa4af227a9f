"""How much faster a run is under max_staleness, and whether it learns as well.

    python -m benchmarks.agents.staleness [SEEDS]

A tiny model really samples and learns. Sleep stretches both the sampling of a batch and the update to the same time,
as on devices of their own.
"""

import sys
import tempfile
import time
import warnings
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from lightning.pytorch import Callback

from lit_rlhf.engines import Completion, Request, Sampling, TorchEngine
from tests.tiny import Run, build_model

SECONDS, ITERATIONS, LAST = 0.4, 60, 10


def climbs(response: str) -> float:
    """The share of steps that go up the alphabet by one letter, so the best word depends on the one before."""
    words = [word for word in response.split() if len(word) == 1]
    return sum(ord(after) - ord(before) == 1 for before, after in pairwise(words)) / 5


def sleep_until(moment: float) -> None:
    time.sleep(max(moment - time.perf_counter(), 0))


class SlowSampler(TorchEngine):
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        end, completions = time.perf_counter() + SECONDS, super().generate(requests, sampling)
        sleep_until(end)
        return completions


class SlowUpdate(Callback):
    def on_train_start(self, *_: Any) -> None:
        self.began = time.perf_counter()

    def on_train_batch_start(self, *_: Any) -> None:
        self.end = time.perf_counter() + SECONDS

    def on_train_batch_end(self, *_: Any) -> None:
        sleep_until(self.end)
        self.seconds = time.perf_counter() - self.began


def measure(folder: Path, policy: str, staleness: int, seed: int) -> tuple[float, float, float]:
    """The seconds, the score at the end, and the mean score of the whole run."""
    data = {"engine": SlowSampler(batch_responses=64), "rewards": [climbs], "prompts_per_iteration": 8}
    clock, model = SlowUpdate(), {"algorithm": "grpo", "actor_lr": 1e-3}
    options = {"seed": seed, "max_steps": ITERATIONS, "enable_checkpointing": False}
    scores = Run(folder, policy, model, data | {"max_staleness": staleness}, [clock], **options).column("reward/score")
    return clock.seconds, fmean(scores[-LAST:]), fmean(scores)


def main(seeds: str = "5") -> None:
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        policy = build_model(Path(scratch, "policy"), "qwen3")
        for staleness in (0, 2):
            runs = [
                measure(Path(scratch, f"{staleness}-{seed}"), policy, staleness, seed) for seed in range(int(seeds))
            ]
            seconds, last, mean = (f"{fmean(each):.3f} ± {stdev(each):.3f}" for each in zip(*runs, strict=True))
            print(f"max_staleness {staleness}: {seconds} s; score {last} at the end, {mean} over the run", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
