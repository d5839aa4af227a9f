"""The shipped configs on a simulated cluster of H100s: python -m benchmarks.cluster [70b | 30b] [FLAGS OF FIT]

It needs no GPU, and its figures are estimates. tests/cluster/clock.py says how seconds are counted.
"""

import logging
import sys

import transformers

from lit_rlhf.checks.capacity import gib
from tests.cluster.simulation import LLAMA_70B, MIXTURE, PIPELINED, QWEN3_30B_A3B, SHIPPED, Outcome, simulate


def describe(outcome: Outcome) -> list[str]:
    seconds, total, sizes = outcome.seconds, outcome.overlapped, outcome.sizes
    fullest = max(outcome.peaks, key=outcome.peaks.__getitem__)
    parts = {
        "arithmetic": seconds["arithmetic"],
        **{f"memory traffic: {purpose}": each for purpose, each in outcome.traffic.most_common()},
        "waiting for transfers": total * (1 - outcome.busy_share),
    }
    return [
        f"Micro-batches of {sizes.micro_batch_tokens:,} tokens, and logits for {sizes.logit_chunk_tokens:,}.",
        f"The peak is {gib(outcome.peaks[fullest])}, in {fullest}. "
        f"check estimates {gib(outcome.estimate)} ({outcome.error:+.1%}). Both leave out the runtime.",
        f"An iteration's training takes {total:.2f} s:",
        *(f"  {part:<36}{each:7.2f} s{each / total:8.1%}" for part, each in parts.items()),
        f"With no overlap it takes {seconds.total():.2f} s, of which {seconds['arithmetic'] / seconds.total():.1%} is "
        f"arithmetic, {seconds['collectives']:.2f} s collectives and {seconds['host transfers']:.2f} s host transfers.",
    ]


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    if sys.argv[1:2] == ["70b"]:
        for stage in range(4):  # memory only, as a stage alone says nothing of the time
            outcome = simulate(PIPELINED, *sys.argv[2:], shape=LLAMA_70B, stage=stage)
            print(f"{PIPELINED.name}, stage {stage}", *describe(outcome)[:2], sep="\n  ", flush=True)
    elif sys.argv[1:2] == ["30b"]:  # memory only, as the clock knows nothing of links between nodes
        print(MIXTURE.name, *describe(simulate(MIXTURE, *sys.argv[2:], shape=QWEN3_30B_A3B))[:2], sep="\n  ")
    else:
        for config in SHIPPED:
            print(config.name, *describe(simulate(config, *sys.argv[1:])), sep="\n  ", flush=True)
