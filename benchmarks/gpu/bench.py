"""What every part gets: the device, the models' folders, and a way to train."""

import csv
import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, seed_everything

from lit_rlhf import RLHFModule, RLHFTrainer, RolloutDataModule

Rows = list[dict[str, float]]


@dataclass(frozen=True)
class Bench:
    device: torch.device
    folder: Path

    @property
    def on_gpu(self) -> bool:
        return self.device.type != "cpu"

    def size(self, on_gpu: Any, on_cpu: Any) -> Any:
        return on_gpu if self.on_gpu else on_cpu

    def model(self, name: str) -> str:
        return str(self.folder / "models" / name)

    @property
    def questions(self) -> Path:
        return self.folder / "questions.jsonl"

    def fit(
        self,
        run: str,
        policy: str,
        model: dict[str, Any],
        data: dict[str, Any],
        callbacks: Sequence[Callback] = (),
        **trainer: Any,
    ) -> Rows:
        """Starts the run of this name, or resumes it. Returns its metrics."""
        seed_everything(0, verbose=False)
        folder, options = self.folder / "runs" / run, {"enable_progress_bar": False} | trainer
        module = RLHFModule(self.model(policy), **{"algorithm": "grpo"} | model)
        prompts = RolloutDataModule(self.questions, rewards=[evenness], **{"prompts_per_iteration": 4} | data)
        fitting = RLHFTrainer(folder, accelerator=self.device.type, devices=1, callbacks=list(callbacks), **options)
        fitting.fit(module, datamodule=prompts, ckpt_path="last")
        with (folder / "metrics.csv").open() as file:
            return [{name: float(value) for name, value in row.items() if value} for row in csv.DictReader(file)]


def evenness(response: str) -> float:
    words = response.split()
    return sum(word[-1] in "02468" for word in words) / max(len(words), 1)


def say(text: str) -> None:
    print(f"  {text}", flush=True)


def require(holds: bool, problem: str) -> None:
    if not holds:
        raise SystemExit(problem)


def enter(function: str, device: str, folder: Path, log: Path) -> None:
    """The start of a part's process."""
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    module, name = function.split(":")
    place = torch.device("cuda", 0) if device == "cuda" else torch.device("cpu")
    getattr(import_module(f"benchmarks.gpu.{module}"), name)(Bench(place, folder))
