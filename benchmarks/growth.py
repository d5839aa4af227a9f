"""How fast the engine samples, and how time and memory grow with the work.

python -m benchmarks.growth train.jsonl [engine] [prompts] [length] [leaks]
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from lightning.pytorch import Callback
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from benchmarks.runs import GIB, fit
from lit_rlhf.cli.configured import ConfiguredRun
from lit_rlhf.cli.terminal import plain_terminal
from lit_rlhf.engines import Request, TorchEngine
from lit_rlhf.models.weights import ModelWeights
from tests.tiny import PROMPTS, WORDS, build_model

GRPO, RECOMMENDED = "--config=benchmarks/grpo.yaml", "--config=callbacks/recommended.yaml"


class Resident(Callback):
    def __init__(self) -> None:
        self.bytes: list[int] = []

    def on_train_batch_end(self, *_: Any) -> None:
        self.bytes.append(psutil.Process().memory_info().rss)


def train(*flags: str, callback: Callback | None = None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        place = [f"--trainer.default_root_dir={folder}", "--trainer.enable_progress_bar=false"]
        cli = ConfiguredRun("fit", [*flags, *place])
        cli.trainer.callbacks[:0] = [callback] if callback else []
        cli.trainer.fit(cli.model, datamodule=cli.datamodule)


@torch.no_grad()
def engine(questions: Path) -> None:
    cli = ConfiguredRun("fit", [GRPO, f"--data.train_files={questions}"])
    data, source, ours = cli.datamodule, cli.model.policy_source, TorchEngine()
    data.prepare(cli.model)
    model = AutoModelForCausalLM.from_pretrained(source.name, dtype=torch.float32)
    ours.start(source, torch.device("cpu"), data.longest)
    ours.load_weights(ModelWeights(model))

    def by_engine(prompts: list[Any]) -> int:
        requests = [Request(prompt, seed) for seed, prompt in enumerate(prompts)]
        return sum(len(completion.ids) for completion in ours.generate(requests, data.sampling))

    def by_generate(prompts: list[Any]) -> int:
        batch = data.tokenizer.pad({"input_ids": list(map(list, prompts))}, padding_side="left", return_tensors="pt")
        ids = model.generate(**batch, do_sample=True, top_k=0, max_new_tokens=data.sampling.max_new_tokens)
        stops = torch.isin(ids[:, batch.input_ids.shape[1] :], torch.tensor(list(data.sampling.stop_ids))).long()
        return int((stops.cumsum(-1) == stops).sum())

    totals = {by_engine: [0.0, 0.0], by_generate: [0.0, 0.0]}
    for first in range(0, 8, 2):
        prompts = [data.train_batches.prompts[at].ids for at in (first, first + 1) for _ in range(8)]
        for sample, total in totals.items():
            began, tokens = time.perf_counter(), sample(prompts)
            if first:  # the first batch warms up
                total[:] = total[0] + tokens, total[1] + time.perf_counter() - began
    fast, slow = (tokens / seconds for tokens, seconds in totals.values())
    print(f"TorchEngine {fast:.0f} tokens/s, generate {slow:.0f}: {fast / slow:.2f} times")


def prompts(questions: Path) -> None:
    """The larger batch holds the smaller one ten times over, so that lengths play no part."""
    rows, timings = questions.read_text().splitlines(keepends=True)[:2], []
    with tempfile.TemporaryDirectory() as folder:
        # Numbered, or equal prompts would be computed once.
        numbered = [row.replace('": "', f'": "{copy}. ', 1) for copy in range(10) for row in rows]
        (file := Path(folder, "prompts.jsonl")).write_text("".join(numbered))
        for size, steps in ((2, 3), (20, 2)):
            flags = (f"--data.prompts_per_iteration={size}", f"--trainer.max_steps={steps}")
            timings.append(fit("benchmarks/grpo.yaml", f"--data.train_files={file}", *flags))
            print(f"{size:2} prompts: {timings[-1]}", flush=True)
    few, many = timings
    print(f"time {many.seconds / few.seconds:.1f} times, memory {many.peak_bytes / few.peak_bytes:.2f} times")


class WidestLogits(TorchDispatchMode):
    """The most rows of any tensor that has the vocabulary as one of its sizes."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.vocabulary, self.rows = vocabulary, 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and self.vocabulary in tensor.shape:
                self.rows = max(self.rows, tensor.numel() // self.vocabulary)
        return result


def tiny_flags(folder: str, **shape: Any) -> list[str]:
    policy = build_model(folder, "llama", **shape)
    return [f"--model.policy={policy}", f"--data.train_files={PROMPTS}", "--data.rewards=tests/tiny.py:variety"]


def length(_: Path) -> None:
    words = [*WORDS, *(f"w{number}" for number in range(150_000 - len(WORDS)))]
    with tempfile.TemporaryDirectory() as folder:
        flags = [*tiny_flags(folder, words=words, max_position_embeddings=1024), "--trainer.max_steps=1"]
        for tokens in (64, 640):
            with WidestLogits(len(words)) as widest:
                train(GRPO, *flags, "--data.samples_per_prompt=4", f"--data.max_new_tokens={tokens}")
            print(f"8 responses of {tokens} tokens: at most {widest.rows} × {len(words):,}")


def leaks(_: Path) -> None:
    """At a higher learning rate, responses grow into their limit, and the callbacks end the run."""
    with tempfile.TemporaryDirectory() as folder:
        flags = [*tiny_flags(folder), "--data.prompts_per_iteration=4", "--data.max_new_tokens=8", RECOMMENDED]
        train(*flags, "--trainer.max_steps=500", "--model.actor_lr=1e-6", callback=(resident := Resident()))
    print("resident GiB after iteration", {at: round(resident.bytes[at - 1] / GIB, 4) for at in (20, 100, 300, 500)})


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (leaks, length, engine, prompts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=lambda name: Path(name).absolute(), help="GSM8K as JSONL")
    parser.add_argument("measures", nargs="*", help=f"of {', '.join(measures)}; by default all")
    given = parser.parse_args()
    with plain_terminal():
        for name in given.measures or measures:
            measures[name](given.questions)
