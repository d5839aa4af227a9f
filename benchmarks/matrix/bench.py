"""Runs one case through `lit-rlhf fit`, and checks what must hold in every task."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
import yaml
from safetensors.torch import load_file

from benchmarks.matrix.pairs import Case, Matrix
from lit_rlhf.events import Event
from tests.parallel.comparing import numbers
from tests.parallel.launch import command, finish, fork
from tests.tiny import read_jsonl

ITERATIONS, SAVED_AT = 4, 2


@dataclass(frozen=True)
class Outcome:
    rows: list[dict[str, float]]
    events: list[dict[str, Any]]
    weights: dict[str, torch.Tensor]

    @classmethod
    def of(cls, run: Path) -> "Outcome":
        result = run / "reward_model" if (run / "reward_model").exists() else run / "policy"
        return cls(numbers(run), read_jsonl(run / "events.jsonl"), load_file(result / "model.safetensors"))


@dataclass(frozen=True)
class Bench(ABC):
    matrix: ClassVar[Matrix]
    policies: Mapping[str, str]

    @abstractmethod
    def base_config(self, case: Case) -> dict[str, Any]: ...

    @abstractmethod
    def check_outcome(self, case: Case, outcome: Outcome) -> None:
        """Of the unbroken run, and of the resumed one."""

    def flags(self, case: Case) -> list[str]:
        return []

    def resized(self, case: Case) -> str:
        """The level of `ranks` to resume on."""
        return "fsdp" if case["ranks"] == "one" else "one"

    def rounds_alike(self, case: Case) -> bool:
        """Whether a resume in place repeats the last digit."""
        return True

    def repeatable_metrics(self, case: Case, names: set[str]) -> set[str]:
        return names - {"experts/max_rank_load"} if case["resume"] == "resized" else names

    def check_works(self, case: Case, folder: Path) -> None:
        unbroken = self._finished(case, folder / "unbroken")
        assert all(weight.dtype == torch.float32 and weight.isfinite().all() for weight in unbroken.weights.values())
        start = load_file(f"{self.policies[case['model']]}/model.safetensors")
        if case.get("task") != "reward":  # which has another head
            assert unbroken.weights.keys() == start.keys()
        is_unchanged = all(torch.equal(start.get(name, weight), weight) for name, weight in unbroken.weights.items())
        restored = {Event(**event).restored_step for event in unbroken.events if event["step"] == ITERATIONS} - {None}
        kept = [row for row in unbroken.rows if 0 < row["step"] <= min(restored, default=ITERATIONS)]
        assert is_unchanged == all(row.get("kl/step") == 0 for row in kept)  # none, or only flat groups
        if case["callbacks"] in ("steering", "resetting"):
            stack = self.matrix.features["callbacks"][case["callbacks"]]["trainer"]["callbacks+"]
            silent = {each["class_path"] for each in stack} - {event["callback"] for event in unbroken.events}
            assert not silent, f"{silent} never acted"
        if case["resume"] != "never":
            self._check_resume(case, folder, unbroken)

    def check_refused(self, levels: Case, name: str, folder: Path) -> None:
        codes, log = self._fit(self.matrix.plainest | levels, folder / "run")
        assert 0 not in codes and None not in codes and "Traceback" not in log, log[-3000:]
        assert name in log.strip().splitlines()[-1], log[-3000:]
        began = [*folder.glob("run/rollouts/*"), *folder.glob("run/checkpoints/*")]
        assert not began, "it was refused only after an iteration"

    def _check_resume(self, case: Case, folder: Path, unbroken: Outcome) -> None:
        if case["resume"] == "resized":
            case = {**case, "ranks": self.resized(case)}
        checkpoint = folder / f"unbroken/checkpoints/step_{SAVED_AT:06}"
        resumed = self._finished(case, folder / "resumed", f"--ckpt_path={checkpoint}")
        rest = [row for row in unbroken.rows if row["step"] > SAVED_AT]
        assert [row["step"] for row in resumed.rows] == [row["step"] for row in rest]
        names = self.repeatable_metrics(case, {name for row in resumed.rows + rest for name in row})
        if not names:
            return
        rows, rest = ([{name: row[name] for name in names & row.keys()} for row in run] for run in (resumed.rows, rest))
        is_in_place = case["resume"] == "in_place"
        if is_in_place and self.rounds_alike(case):
            torch.testing.assert_close(rows, rest, atol=0, rtol=0)
            assert resumed.events == [event for event in unbroken.events if event["step"] > SAVED_AT]
            torch.testing.assert_close(resumed.weights, unbroken.weights, atol=0, rtol=0)
            return
        is_fp32 = case["precision"] == "32-true"  # in bf16, other rounding soon draws other tokens
        if is_in_place or is_fp32:
            torch.testing.assert_close(rows[0], rest[0], atol=1e-4, rtol=1e-2)
        rolled_back = any(event["action"] == "rollback" for event in resumed.events)
        if is_fp32 and (is_in_place or not rolled_back):  # snapshots fit one layout only
            torch.testing.assert_close(resumed.weights, unbroken.weights, atol=1e-4, rtol=0)

    def _finished(self, case: Case, run: Path, *flags: str) -> Outcome:
        codes, log = self._fit(case, run, *flags)
        assert set(codes) == {0} and "Traceback" not in log, log[-3000:]
        outcome = Outcome.of(run)
        assert outcome.rows[-1]["step"] == ITERATIONS
        assert all(math.isfinite(value) for row in outcome.rows for value in row.values())
        self.check_outcome(case, outcome)
        return outcome

    def _fit(self, case: Case, run: Path, *flags: str) -> tuple[list[int | None], str]:
        run.parent.mkdir(parents=True, exist_ok=True)
        length = {"max_steps": ITERATIONS, "val_check_interval": 2, "accelerator": "cpu", "default_root_dir": str(run)}
        configs = {"base": self.base_config(case) | {"trainer": length, "checkpoint_every": SAVED_AT}}
        configs |= {name: config for name, level in case.items() if (config := self.matrix.features[name][level])}
        for name, config in configs.items():
            Path(f"{run}.{name}.yaml").write_text(yaml.safe_dump(config))
        arguments = [*(f"--config={run}.{name}.yaml" for name in configs), *self.flags(case), *flags]
        ranks = 1 if case["ranks"] == "one" else 2
        codes = finish(fork(command, "fit", *arguments, ranks=ranks, log=f"{run}.log"), seconds=400)
        return codes, "".join(Path(f"{run}.log.{rank}").read_text() for rank in reversed(range(ranks)))
