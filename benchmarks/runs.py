"""Runs a trainer in a process of its own, and measures it from outside."""

import csv
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import psutil

ROOT = Path(__file__).parents[1]
GIB = 2**30
TRL_VERSIONS = {"grpo": "1.20.0", "ppo": "1.12.0"}  # the last with PPO


@dataclass(frozen=True)
class Timing:
    """The first iteration warms up, and is left out."""

    ends: list[float]  # when each iteration ended
    tokens: list[float]  # that each generated
    peak_bytes: float
    rows: list[dict[str, float]] = field(default_factory=list)  # of metrics.csv

    @property
    def seconds(self) -> float:
        return (self.ends[-1] - self.ends[0]) / (len(self.ends) - 1)

    @property
    def tokens_per_second(self) -> float:
        return fmean(self.tokens[1:]) / self.seconds

    def mean(self, metric: str) -> float:
        return fmean(row[metric] for row in self.rows[1:])

    def __str__(self) -> str:
        return f"{self.seconds:7.2f} s{self.tokens_per_second:8.1f} tokens/s{self.peak_bytes / GIB:7.2f} GiB"


def run(command: list[object], **environment: str) -> int:
    """Returns the peak of the process's resident bytes, plus that of its workers."""
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(
            list(map(str, command)), cwd=ROOT, stdout=log, stderr=subprocess.STDOUT, env=os.environ | environment
        )
        workers = 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with suppress(psutil.Error):
                workers = max(workers, sum(child.memory_full_info().uss for child in process.children(True)))
            time.sleep(1)
        if ended[1]:
            log.seek(0)
            raise SystemExit(f"{command} failed:\n{log.read()[-4000:]}")
    return ended[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024) + workers


def install_trl(version: str) -> Path:
    """In a folder of its own, to be put on the path beside this environment's torch and transformers."""
    place = Path(sys.prefix, "peers", f"trl-{version}")
    if not place.exists():
        run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", place, f"trl=={version}"])
    return place


def fit(config: str, *flags: object, device: str = "cpu") -> Timing:
    """Through the command, with all that a run writes and shows."""
    with tempfile.TemporaryDirectory() as name:
        place = [f"--trainer.default_root_dir={name}", f"--trainer.accelerator={device}", "--trainer.devices=1"]
        peak = run([sys.executable, "-m", "lit_rlhf", "fit", "--config", config, *place, *flags])
        with Path(name, "metrics.csv").open() as file:
            rows = [{key: float(value) for key, value in row.items() if value} for row in csv.DictReader(file)]
        ends = sorted(file.stat().st_mtime for file in Path(name).glob("rollouts/*.jsonl"))
    tokens = [row["response/count"] * row["response/length"] for row in rows]
    return Timing(ends, tokens, peak if device == "cpu" else rows[-1]["time/peak_memory_gib"] * GIB, rows)
