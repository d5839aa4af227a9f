"""The features of SFT, reward models and DPO."""

from pathlib import Path
from typing import Any

from benchmarks.matrix.bench import Bench, Outcome
from benchmarks.matrix.levels import SHARED_FEATURES, SHARED_REFUSALS, at, callbacks, instance, preset
from benchmarks.matrix.pairs import Case, Matrix
from tests.tasks.tasks import SUPERVISED, rows
from tests.tiny import read_jsonl, write_jsonl

FEATURES: dict[str, dict[str, dict[str, Any]]] = {
    "task": {task: {} for task in SUPERVISED},
    **SHARED_FEATURES,
    "callbacks": {
        "none": {},
        "recommended": preset("recommended"),
        "steering": callbacks(
            instance("GradientGuard", limit=1e-3),
            instance("LRBackoff", when=at(2)),
            instance("Rollback", when=at(3), calm=1, every_steps=1, storage="disk"),
        ),
    },
}
REFUSED: list[tuple[Case, str]] = [*SHARED_REFUSALS, ({"task": "reward", "model": "images"}, "images")]


class SupervisedBench(Bench):
    matrix = Matrix(FEATURES, REFUSED)

    def base_config(self, case: Case) -> dict[str, Any]:
        task, policy = case["task"], Path(self.policies[case["model"]])
        examples = rows(task)
        if case["model"] == "images":
            prompts = read_jsonl(policy / "rows.jsonl")
            examples = [example | prompt for example, prompt in zip(examples, prompts * 2, strict=True)]
        file = write_jsonl(policy / f"{task}.jsonl", examples)
        data = {"train_files": file, "val_files": file, "batch_size": 3}
        return {"task": task, "model": {"policy": str(policy), "lr": 3e-4}, "data": data}

    def check_outcome(self, case: Case, outcome: Outcome) -> None:
        assert all(row["train/grad_norm"] > 0 for row in outcome.rows if row["step"]), "it learnt nothing"
        assert "val/loss" in outcome.rows[-1]
