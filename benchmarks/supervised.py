"""SFT and DPO beside TRL, on the same rows in the same order: python -m benchmarks.supervised train.jsonl

A GSM8K question is the user's turn, and its worked answer the assistant's. In a pair, the rejected side is the next
question's answer. Each side runs in a process of its own, and the first update is left out.
"""

import argparse
import json
import sys
import tempfile
import time
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback

from benchmarks.runs import GIB, TRL_VERSIONS, Timing, install_trl, run
from lit_rlhf.history.reading import finite_values, read_history

BATCH_SIZES = {"sft": 8, "dpo": 4}


class Clock(Callback):
    def on_train_start(self, *_: Any) -> None:
        self.began = time.perf_counter()

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        module.log("time/ended", time.perf_counter() - self.began)


def write_rows(task: str, questions: Path, count: int, path: Path) -> None:
    with questions.open() as file:
        problems = [json.loads(line) for line in islice(file, count + 1)]
    with path.open("w") as file:
        for problem, other in pairwise(problems):
            right, wrong = ([{"role": "assistant", "content": each["answer"]}] for each in (problem, other))
            sides = {"completion": right} if task == "sft" else {"chosen": right, "rejected": wrong}
            print(json.dumps({"prompt": [{"role": "user", "content": problem["question"]}]} | sides), file=file)


def time_ours(job: dict[str, Any], folder: Path) -> Timing:
    flags = {"task": job["task"], "model.policy": job["model"], "data.train_files": job["rows"], "data.shuffle": False}
    flags |= {"data.batch_size": job["batch_size"], "trainer.accelerator": "cpu", "trainer.enable_checkpointing": False}
    flags |= {"trainer.default_root_dir": folder, "trainer.callbacks+": "benchmarks.supervised.Clock"}
    peak = run([sys.executable, "-m", "lit_rlhf", "fit", *(f"--{name}={value}" for name, value in flags.items())])
    return Timing(finite_values(read_history(folder), "time/ended"), [], peak)


def time_trl(job: dict[str, Any], micro_batch: int, folder: Path) -> Timing:
    (folder / "job.json").write_text(json.dumps(job | {"micro_batch": micro_batch}))
    place = install_trl(TRL_VERSIONS["grpo"])
    peak = run([sys.executable, "-m", "benchmarks.trl_side", folder], PYTHONPATH=str(place))
    return Timing(json.loads((folder / "result.json").read_text())["ends"], [], peak)


def compare(task: str, arguments: argparse.Namespace, folder: Path) -> None:
    job = {"task": task, "model": arguments.model, "rows": str(folder / "rows.jsonl"), "batch_size": BATCH_SIZES[task]}
    write_rows(task, arguments.questions, arguments.iterations * job["batch_size"], Path(job["rows"]))

    def shown(name: str, timing: Timing) -> float:
        print(f"{task}: {name:<28}{timing.seconds:7.2f} s{timing.peak_bytes / GIB:7.2f} GiB", flush=True)
        return timing.seconds

    ours = shown("lit-rlhf", time_ours(job, folder / "run"))
    peers = [
        shown(f"TRL, micro-batches of {size}", time_trl(job, size, folder)) for size in arguments.trl_micro_batches
    ]
    if peers:
        print(f"{task}: {min(peers) / ours:.2f} times the speed of TRL's fastest", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="GSM8K as JSONL")
    parser.add_argument("--tasks", nargs="+", choices=BATCH_SIZES, default=list(BATCH_SIZES))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--iterations", type=int, default=3)
    parser.add_argument("--trl_micro_batches", type=int, nargs="*", default=[1, 2, 4], help="rows; each is tried")
    given = parser.parse_args()
    for each in given.tasks:
        with tempfile.TemporaryDirectory() as name:
            compare(each, given, Path(name))
