"""How long ranks take in lockstep, against a perfect share of the same work: python -m benchmarks.balance

Responses have log-normal lengths, in groups of 8 to a prompt of 200 tokens. The perfect share computes each prompt
once. The floor is what no plan can beat, since a mini-batch takes at least as long as its longest response.
"""

import math
import random
from collections.abc import Sequence
from itertools import product
from statistics import fmean
from typing import NamedTuple

from lit_rlhf.models.flops import Flops
from lit_rlhf.models.packing import Packing
from lit_rlhf.training.balance import Packer

QWEN_7B = Flops(by_token=2 * 6.53e9, by_pair=4 * 28 * 3584, by_logits=2 * 152064 * 3584)
BY_TOKENS = Flops(1, 0, 0)
GROUP, PROMPT, LONGEST, SIGMA = 8, 200, 32768, 0.8


def log_normal_lengths(count: int, mean: float, seed: int) -> list[int]:
    stream = random.Random(seed)
    return [min(math.ceil(stream.lognormvariate(math.log(mean) - SIGMA**2 / 2, SIGMA)), LONGEST) for _ in range(count)]


class Ratios(NamedTuple):
    arithmetic: float  # of a 7B model, which is what the plan evens out
    its_floor: float
    tokens: float
    their_floor: float


def lockstep_ratios(ranks: int, responses: int, mini_batches: int, mean: int, budget: int, seed: int) -> Ratios:
    lengths, size = log_normal_lengths(responses, mean, seed), responses // mini_batches
    prompts = [(row // GROUP,) * PROMPT for row in range(responses)]
    packer = Packer(prompts, lengths, Packing(math.inf), QWEN_7B, ranks, budget)
    updates = [range(start, start + size) for start in range(0, responses, size)]
    steps = [step for rows in updates for step in packer.plan(rows)]

    def ratios(flops: Flops) -> tuple[float, float]:
        def cost(rows: Sequence[int]) -> float:
            groups = {row // GROUP for row in rows}
            return len(groups) * flops.of_prompt(PROMPT) + sum(flops.of_response(PROMPT, lengths[row]) for row in rows)

        lockstep = sum(max(cost(load.rows) for load in step) for step in steps)
        floor = sum(max(cost(rows) / ranks, *(cost([row]) for row in rows)) for rows in updates)
        balanced = cost(range(responses)) / ranks
        return lockstep / balanced, floor / balanced

    return Ratios(*ratios(QWEN_7B), *ratios(BY_TOKENS))


if __name__ == "__main__":
    print("| ranks | responses | mini-batches | mean length | micro-batch | arithmetic | floor | tokens | floor |")
    print("| --- " * 9 + "|")
    for layout, mean, budget in product([(8, 1024, 1), (64, 8192, 16)], (2400, 6400), (16384, 32768, 65536)):
        seeds = [lockstep_ratios(*layout, mean, budget, seed) for seed in range(10, 20)]
        figures = (f"{fmean(values):.2f}" for values in zip(*seeds, strict=True))
        print("|", " | ".join(map(str, (*layout, mean, budget, *figures))), "|", flush=True)
