"""A toy task to which things happen, under the conditions of recommended.yaml that watch the score."""

import itertools
import math
import random

import torch
from lightning.pytorch import Callback

from lit_rlhf.callbacks import Rollback
from lit_rlhf.conditions import Drop
from lit_rlhf.rewards import Reward
from tests.tiny import WORDS, write_jsonl

ONSET, PROMPTS_A_STEP = 14, 8  # trouble begins once so many steps are done
MODEL = {"algorithm": "grpo", "use_reference": False, "kl_coef": 0, "mini_batches": 1, "actor_lr": 3e-3}
FAULTS = {
    "zeros": lambda score: 0.0,
    "missing": lambda score: math.nan,
    "flipped": lambda score: 1 - score,
    "random": lambda score: random.random() - 1,
    "less one": lambda score: score - 1,
}


class Grader(Reward):
    """The share of "a", times the row's answer, which stands for how easy it is."""

    is_grader = True

    def __init__(self, fault=None, until=math.inf):
        super().__init__("grader")
        self.fault, self.until = fault, until

    def __call__(self, samples):
        scores = [each.response.split().count("a") / 6 * float(each.prompt.ground_truth) for each in samples]
        is_faulty = self.fault and ONSET <= self.progress.global_step < self.until
        return list(map(FAULTS[self.fault], scores)) if is_faulty else scores


class Scheduled(Reward):
    """A bonus that is annealed, so that stored responses never score as they did."""

    is_shaping = True

    def __call__(self, samples):
        return [0.3 * (1 - self.progress.global_step / 30)] * len(samples)


class Lobotomy(Callback):
    """The policy forgets how to say "a"."""

    def __init__(self, *steps):
        self.steps = steps

    @torch.no_grad()
    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step in self.steps:
            module.actor.lm.get_output_embeddings().weight[WORDS.index("a")] *= -1


def prompts(file, ease=lambda step: 1, steps=40):
    texts = list(map(" ".join, itertools.product("bcdefghi", repeat=3)))
    random.Random(0).shuffle(texts)
    rows = [{"prompt": texts[at], "answer": str(ease(at // PROMPTS_A_STEP))} for at in range(steps * PROMPTS_A_STEP)]
    return write_jsonl(file, rows)


def rollback(**options):
    scores = [Drop(name, 0.25, smooth=3, optional=True) for name in ("reward/score", "task/score")]
    return Rollback([*scores, Drop("val/score", 0.15, optional=True)], **{"calm": 3, "every_steps": 3} | options)


def settings(folder, steps=22, data=(), model=(), **trainer):
    data = {"rewards": [Grader()], "train_files": prompts(folder / "prompts.jsonl")} | dict(data)
    data |= {"prompts_per_iteration": PROMPTS_A_STEP, "samples_per_prompt": 4, "shuffle": False}
    quick = {"enable_checkpointing": False, "save_rollouts": False}
    return {"model": MODEL | dict(model), "data": data, "max_steps": steps} | quick | trainer


def findings(run):
    return [(event["action"], event["cause"]) for event in run.events if "cause" in event]
