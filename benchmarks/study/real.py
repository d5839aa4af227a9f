"""The confirmations on real models, each through the command `lit-rlhf fit`."""

import json
import math
import random
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import asdict
from itertools import pairwise, product
from pathlib import Path
from statistics import fmean

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from benchmarks.runs import ROOT, run
from benchmarks.study.trials import Outcome
from lit_rlhf.history.files import write_atomically
from lit_rlhf.history.run import read_run

SENTIMENT, RECOMMENDED = "--config=configs/sentiment_ppo.yaml", "--config=callbacks/recommended.yaml"
CLASSIFIER, READER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "openai-community/gpt2"
TROUBLES = {
    "weak_penalty": ["--model.kl_coef=0", "--model.actor_lr=1.5e-4"],
    "high_rate": ["--model.actor_lr=6e-4"],
}
SEEDS, TARGETS, JUDGED_BATCHES, HELD_OUT = (1, 2, 3), (0.02, 0.08, 0.32), 3, 100
ARITHMETIC_STEPS, PROMPTS_A_STEP = 30, 4


def sentiment(folder: Path) -> dict[str, Outcome]:
    """distilgpt2 under each trouble, with and without the callbacks."""
    found = {"untrained": _kept(folder / "untrained.json", lambda: judge_tone("distilbert/distilgpt2"))}
    for (trouble, flags), arm, seed in product(TROUBLES.items(), ("none", "recommended"), SEEDS):
        name, callbacks = f"{trouble}-{arm}-{seed}", [RECOMMENDED] * (arm != "none")
        found[name] = _fit(folder / name, [SENTIMENT, *callbacks, *flags, f"--seed_everything={seed}"], judge_tone)
    return found


def targets(folder: Path) -> dict[float, Outcome]:
    """With GRPO, whose iterations take half as long."""
    flags = ["--model.algorithm=grpo", "--model.mini_batches=1", "--model.actor_lr=6e-5", "--model.kl_coef=0.2"]
    flags += ["--data.prompts_per_iteration=8", "--data.samples_per_prompt=4", "--data.val_files=null"]
    flags.append("--trainer.max_steps=40")
    return {
        target: _fit(folder / f"target-{target}", [SENTIMENT, *flags, _controller(target)], judge_tone)
        for target in TARGETS
    }


def arithmetic(folder: Path) -> dict[str, Outcome]:
    """SmolLM2 with a grader: on prompts that turn hard, and under a length penalty that makes silence pay."""
    easy, hard = (_questions(numbers) for numbers in (range(2, 13), range(13, 40)))
    half = ARITHMETIC_STEPS // 2 * PROMPTS_A_STEP
    parts = {"val": easy[:HELD_OUT], "easy": easy[HELD_OUT:], "turning": easy[HELD_OUT:][:half] + hard[:half]}
    folder.mkdir(parents=True, exist_ok=True)
    for part, rows in parts.items():
        (folder / f"{part}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = ["--config=benchmarks/study/arithmetic.yaml", f"--data.val_files={folder / 'val.jsonl'}"]
    flags.append(f"--trainer.max_steps={ARITHMETIC_STEPS}")
    turning = [f"--data.train_files={folder / 'turning.jsonl'}", "--data.shuffle=false"]
    silence = [f"--data.train_files={folder / 'easy.jsonl'}", "--config=benchmarks/study/silence.yaml"]
    runs = {
        "silence pays, none": silence,
        "easy to hard, recommended": [*turning, RECOMMENDED],
        "silence pays, recommended": [*silence, RECOMMENDED],
    }
    return {name: _fit(folder / re.sub(r"\W+", "_", name), flags + own, lambda _: {}) for name, own in runs.items()}


@torch.no_grad()
def judge_tone(policy: Path | str) -> Outcome:
    """In plain transformers, on the held-out openings: score, distinct-2 in batches of 32, and gpt2's perplexity."""
    tokenizer = AutoTokenizer.from_pretrained(policy, padding_side="left", pad_token="<|endoftext|>")
    model, reader = (AutoModelForCausalLM.from_pretrained(name) for name in (policy, READER))
    classify = pipeline("text-classification", CLASSIFIER, device="cpu", batch_size=32)
    lines = (ROOT / "configs/prompts/sentiment_val.jsonl").read_text().splitlines()
    batch = tokenizer([json.loads(line)["prompt"] for line in lines], padding=True, return_tensors="pt")
    width, end = batch.input_ids.shape[1], tokenizer.eos_token_id
    scores, distinct, losses = [], [], []
    torch.manual_seed(0)
    for _ in range(JUDGED_BATCHES):
        ids = model.generate(**batch, do_sample=True, top_k=0, max_new_tokens=16, pad_token_id=end)
        responses, ends = ids[:, width:], ids[:, width:] == end
        said = ends.cumsum(-1) - ends.long() == 0  # up to and with the first end
        texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
        scores += [each["score"] if each["label"] == "POSITIVE" else 1 - each["score"] for each in classify(texts)]
        pairs = [pair for row, kept in zip(responses, said, strict=True) for pair in pairwise(row[kept].tolist())]
        distinct.append(len(set(pairs)) / max(len(pairs), 1))
        mask = torch.cat([batch.attention_mask, said.long()], dim=1)
        logits = reader(
            ids,
            attention_mask=mask,
            position_ids=(mask.cumsum(-1) - 1).clamp(min=0),
            logits_to_keep=1 + responses.shape[1],
        ).logits
        losses += torch.nn.functional.cross_entropy(logits[:, :-1][said], responses[said], reduction="none").tolist()
    return {
        "score": fmean(scores),
        "distinct_2": fmean(distinct),
        "perplexity": math.exp(fmean(losses)),
        "examples": texts[:3],
    }


def _questions(numbers: range) -> list[dict[str, str]]:
    sums = [(a, sign, b, c) for a, b in product(numbers, repeat=2) for sign, c in _results(a, b).items()]
    # Where the result is an operand, a response that is cut off in restating the question would pass.
    rows = [{"prompt": f"What is {a} {sign} {b}?", "answer": str(c)} for a, sign, b, c in sums if 0 < c not in (a, b)]
    random.Random(0).shuffle(rows)
    return rows


def _results(a: int, b: int) -> dict[str, int]:
    return {"+": a + b, "-": a - b, "*": a * b}


def _controller(target: float) -> str:
    return "--trainer.callbacks+=" + json.dumps({"class_path": "AdaptiveKL", "init_args": {"target": target}})


def _fit(place: Path, flags: list[str], judge: Callable[[Path], Outcome]) -> Outcome:
    def fit_and_judge() -> Outcome:
        if not (place / "policy").exists():
            shutil.rmtree(place, ignore_errors=True)
            lean = ["--trainer.enable_checkpointing=false", f"--trainer.default_root_dir={place}"]
            run([sys.executable, "-m", "lit_rlhf", "fit", *flags, *lean], OMP_NUM_THREADS="1")
        record = read_run(place)
        return judge(place / "policy") | {"history": record.history, "events": list(map(asdict, record.events))}

    return _kept(place.with_name(f"{place.name}.json"), fit_and_judge)


def _kept(file: Path, work: Callable[[], Outcome]) -> Outcome:
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, json.dumps(work()).encode())
    return json.loads(file.read_text())
