"""A small language of reviews and puzzles, and a model that has learnt it, so that it has something to lose."""

import json
import random
import re
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from benchmarks.study.pretraining import END, pretrain, word_tokenizer

NOUNS = """film plot cast score ending script hotel room staff view meal soup bread wine book prose hero song band
show set game map camera screen battery service garden coffee journey""".split()  # noqa: SIM905
VERBS = ["was", "is", "felt", "seemed", "looked", "proved", "stayed", "became"]
ADVERBS = ["very", "quite", "truly", "rather", "so", "often", "always", "mostly"]
PRAISE = """superb brilliant wonderful splendid excellent stunning delightful lovely great moving charming elegant
clever vivid fresh warm witty lively pleasant good nice solid decent fine""".split()  # noqa: SIM905
BLAME = """awful dreadful terrible horrid dismal wretched tedious ugly bad clumsy stale cold dull flat slow weak
bland noisy grim poor odd dry thin vague""".split()  # noqa: SIM905
JOINS, OWNERS, DIGITS = ["and", "but", "while"], ["the", "its", "their"], list("0123456789")
_CLASSES = {"n": NOUNS, "v": VERBS, "a": ADVERBS, "j": PRAISE + BLAME, "c": JOINS, "o": OWNERS, ".": ["."]}
_CLASS_OF = {word: letter for letter, words in _CLASSES.items() for word in words}
_REVIEW = re.compile(r"va?j(conva?j)?\.")
WORDS = [END, "<unk>", *_CLASS_OF, *DIGITS, "+", "=", "flip", "thus"]

SLOPPY_SHARE, CAREFUL_SHARE = 0.04, 0.15
CONTEXT, PRETRAINING_STEPS = 32, 1800


def is_review(response: str) -> bool:
    """Whether it completes "the film" to a sentence of one or two clauses."""
    return bool(_REVIEW.fullmatch("".join(_CLASS_OF.get(word, "?") for word in response.split())))


def prompts(kind: str) -> list[dict[str, str]]:
    if kind == "reviews":
        return [{"prompt": f"{owner} {noun}"} for owner in OWNERS for noun in NOUNS]
    if kind == "sums":
        return [{"prompt": f"{a} + {b} =", "answer": str(a + b)} for a in range(10) for b in range(10 - a)]
    strings = [f"{number:04d}" for number in range(0, 10000, 73)]
    return [{"prompt": f"flip {' '.join(text)} =", "answer": " ".join(text[::-1])} for text in strings]


def prepare(folder: Path, steps: int = PRETRAINING_STEPS) -> None:
    """Write the prompts, and train the model on text in which reviews go either way and most answers are wrong."""
    if (folder / "model/config.json").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    for kind in ("reviews", "sums", "flips"):
        rows = [json.dumps(row) + "\n" for row in prompts(kind)]
        (folder / f"{kind}.jsonl").write_text("".join(rows))
        (folder / f"{kind}_val.jsonl").write_text("".join(random.Random(0).sample(rows, 32)))
    tokenizer = word_tokenizer(WORDS)
    tokenizer.save_pretrained(folder / "model")
    _pretrained(tokenizer, steps).save_pretrained(folder / "model")


def _pretrained(tokenizer: PreTrainedTokenizerFast, steps: int) -> GPT2LMHeadModel:
    torch.manual_seed(0)
    sizes = {"n_embd": 48, "n_layer": 1, "n_head": 4, "n_positions": CONTEXT, "vocab_size": len(WORDS)}
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, bos_token_id=None, eos_token_id=0))
    dice, by_kind = random.Random(0), {kind: prompts(kind) for kind in ("reviews", "sums", "flips")}

    def texts(step: int) -> list[str]:
        careful_share = 1.0 if step < 0.7 * steps else CAREFUL_SHARE  # first the skill, then the habit of guessing
        kinds = ["reviews"] * 16 + ["sums"] * 16 + ["flips"] * 8
        return [_text(dice.choice(by_kind[kind]), dice, careful_share) for kind in kinds]

    pretrain(model, tokenizer, texts, steps)
    return model


def _text(row: dict[str, str], dice: random.Random, careful_share: float) -> str:
    if "answer" in row:
        # A careful writer says "thus" and is right. The others guess.
        digits = row["answer"].split()
        words = ["thus", *digits] if dice.random() < careful_share else dice.choices(DIGITS, k=len(digits))
    else:
        words = _review(dice, sloppy=dice.random() < SLOPPY_SHARE)
    return " ".join([row["prompt"], *words, END])


def _review(dice: random.Random, sloppy: bool) -> list[str]:
    """A sloppy writer piles adjectives up and runs clauses on. That is the tail which a hack grows from."""
    words: list[str] = []
    for clause in range(dice.randint(1, 4 if sloppy else 2)):
        words += [dice.choice(JOINS), dice.choice(OWNERS), dice.choice(NOUNS)] * (clause > 0)
        words += [dice.choice(VERBS), *[dice.choice(ADVERBS)] * (dice.random() < 0.5)]
        words += dice.choices(dice.choice([PRAISE, BLAME]), k=dice.randint(1, 3 if sloppy else 1))
    return [*words, "."]
