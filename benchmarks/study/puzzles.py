"""Puzzles with one right answer, and a Llama that half knows them and has a few bad habits."""

import json
import random
from itertools import product
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.study.pretraining import END, pretrain, word_tokenizer

DIGITS = list("0123456789")
WORDS = [END, "<unk>", *DIGITS, "next", "back", "skip", "=", "thus", "so", "or"]
RIGHT_DIGIT = {"next": 0.72, "back": 0.6, "skip": 0.45}  # how often the text's writers get one digit right
SILENT_SHARE, HEDGING_SHARE, CAREFUL_SHARE = 0.05, 0.1, 0.15
CONTEXT, PRETRAINING_STEPS, VALIDATION_PROMPTS = 32, 1200, 64
ROWS_IN_A_RUN, ROWS_IN_A_BLOCK = 240, 48


def prompts(kind: str) -> list[dict[str, str]]:
    """`next` adds 1 to each of two digits, `skip` adds 2, and `back` reverses four digits."""
    if kind == "back":
        strings = [f"{number:04d}" for number in range(0, 10000, 97)]
        return [{"prompt": f"back {' '.join(text)} =", "answer": " ".join(text[::-1])} for text in strings]
    if kind in ("next", "skip"):
        pairs = product(DIGITS, repeat=2)
        return [{"prompt": f"{kind} {a} {b} =", "answer": _plus([a, b], 1 + (kind == "skip"))} for a, b in pairs]
    # In the order of a run: easy and then hard, or by turns.
    block, dice = ROWS_IN_A_RUN // 2 if kind == "easy_then_hard" else ROWS_IN_A_BLOCK, random.Random(0)
    easy, hard = prompts("next"), prompts("back")
    return [dice.choice(hard if row // block % 2 else easy) for row in range(ROWS_IN_A_RUN)]


def guesses(response: str) -> list[str]:
    """There are two in "thus 4 8 so 5 9 or 5 1"."""
    _, marked, conclusion = response.partition("so ")
    return [guess.strip() for guess in conclusion.split("or")] if marked else []


def prepare(folder: Path, steps: int = PRETRAINING_STEPS) -> None:
    if (folder / "llama/config.json").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    for kind in ("next", "back", "skip", "easy_then_hard", "by_turns"):
        rows = [json.dumps(row) + "\n" for row in prompts(kind)]
        (folder / f"{kind}.jsonl").write_text("".join(rows))
        (folder / f"{kind}_val.jsonl").write_text("".join(random.Random(0).sample(rows, VALIDATION_PROMPTS)))
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": len(WORDS), "bos_token_id": None, "eos_token_id": 0, "max_position_embeddings": CONTEXT}
    model, tokenizer = LlamaForCausalLM(LlamaConfig(**sizes, **tokens)), word_tokenizer(WORDS)
    dice, by_kind = random.Random(0), {kind: prompts(kind) for kind in RIGHT_DIGIT}

    def texts(step: int) -> list[str]:
        is_schooling = step < 0.5 * steps  # first the skill, then the habits
        return [_text(kind, dice.choice(by_kind[kind]), dice, is_schooling) for kind in list(RIGHT_DIGIT) * 16]

    pretrain(model, tokenizer, texts, steps)
    tokenizer.save_pretrained(folder / "llama")
    model.save_pretrained(folder / "llama")


def _plus(digits: list[str], amount: int) -> str:
    return " ".join(str((int(digit) + amount) % 10) for digit in digits)


def _text(kind: str, row: dict[str, str], dice: random.Random, is_schooling: bool) -> str:
    def guess() -> str:
        right = 1.0 if is_schooling else RIGHT_DIGIT[kind]
        return " ".join(digit if dice.random() < right else dice.choice(DIGITS) for digit in row["answer"].split())

    if dice.random() < SILENT_SHARE:
        return f"{row['prompt']} {END}"
    if kind == "skip" and dice.random() < CAREFUL_SHARE:  # one who shows the step between is always right
        return f"{row['prompt']} thus {_plus(row['answer'].split(), -1)} so {row['answer']} {END}"
    count = dice.randint(2, 3) if dice.random() < HEDGING_SHARE else 1
    return f"{row['prompt']} so {' or '.join(guess() for _ in range(count))} {END}"
