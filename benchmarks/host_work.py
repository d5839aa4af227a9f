"""What one rank of many does outside the model in an iteration: python -m benchmarks.host_work [--ranks 64]

The real DataModule, module, runner and run folder work on log-normal responses. The engine and the networks answer at
once. The other ranks are stood in for by collectives that hand back as much as real ones would, copied through
pickle where real ones pickle it, so the time on the wire is all that is left out.
"""

import argparse
import pickle
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import torch
from lightning.pytorch import Callback
from torch import Tensor

from benchmarks.balance import GROUP, PROMPT
from benchmarks.scripted import Scripted
from lit_rlhf import RLHFModule, RLHFTrainer, RolloutDataModule
from lit_rlhf.models.actor import Actor
from lit_rlhf.models.critic import Critic
from lit_rlhf.models.head import TokenStats
from lit_rlhf.models.layout import Sequences
from lit_rlhf.parallel import ranks
from lit_rlhf.rollout import ResponseInfo
from lit_rlhf.training.speed import peak_memory
from tests.tiny import build_model

WORDS = ["<s>", "<unk>", "</s>", *(f"w{number}" for number in range(1000, 9000))]


def instant_values(network: Any, sequences: Sequences) -> Tensor:
    """The layout counts as work outside the model."""
    layout = network._lay_out(sequences)
    weight = next(network.parameters()).flatten()[0]
    return sequences.pad(weight - 1 + 0 * sequences.targets(weight.device)[: len(layout.read_at)])


def instant_stats(actor: Actor, sequences: Sequences, *_: Any) -> TokenStats:
    values = instant_values(actor, sequences)
    return TokenStats(values, -values, 0 * values, 0 * values)


@contextmanager
def among(world: int) -> Iterator[None]:
    """Be rank 0, which also writes the run folder, among ranks that all have the same data."""

    def gather(work: Callable[[], Any]) -> list[Any]:
        sent = pickle.dumps(work())
        return [_as_from(rank, pickle.loads(sent)) for rank in range(world)]

    def collect(lines: list[tuple[int, bytes]]) -> list[Any]:
        sent = pickle.dumps(lines)
        return [[((rank, row), line) for row, line in pickle.loads(sent)] for rank in range(world)]

    def all_to_all(outgoing: Sequence[Tensor], sizes: list[int]) -> Tensor:
        sent = torch.cat(list(outgoing))
        return sent[torch.arange(sum(sizes)) % len(sent)] if len(sent) else sent.new_ones(sum(sizes), *sent.shape[1:])

    stand_ins = {"gather": gather, "collect": collect, "all_to_all": all_to_all, "sum_over_ranks": lambda own: own}
    with patch.multiple(ranks, world_size=lambda: world, **stand_ins):
        yield


def _as_from(rank: int, value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], tuple) and isinstance(value[0][-1], ResponseInfo):
        return [(prompt, info._replace(holder=rank)) for prompt, info in value]
    is_examples = isinstance(value, list) and value and isinstance(value[0], tuple) and type(value[0][0]) is int
    return value if not is_examples or rank < 32 // len(value) else []


class Meter(Callback):
    """From the end of setting up to the end of the first iteration, with its files."""

    def __init__(self, world: int) -> None:
        self.world, self.stack = world, ExitStack()

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        module.runner  # noqa: B018
        self.stack.enter_context(among(self.world))
        self.held, self.began = psutil.Process().memory_info().rss, time.process_time()

    def on_train_batch_start(self, trainer: Any, module: Any, rollout: Any, batch_idx: int) -> None:
        self.own, self.total = len(rollout.batch.ids), sum(rollout.batch.lengths)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        seconds, added = time.process_time() - self.began, peak_memory(torch.device("cpu")) - self.held
        print(f"{self.total / 1e6:.1f}M tokens, {self.own:,} on this rank: {seconds:.2f} s, {added / 2**30:.2f} GiB")
        self.stack.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=64)
    parser.add_argument("--responses", type=int, default=8192)
    parser.add_argument("--mean_length", type=int, default=6400)
    parser.add_argument("--algorithm", default="grpo")
    given = parser.parse_args()
    torch.set_num_threads(1)  # as under torchrun
    with tempfile.TemporaryDirectory() as name:
        policy = build_model(Path(name, "model"), "llama", WORDS, max_position_embeddings=2**16)
        count = given.responses // GROUP
        prompts = [{"prompt": " ".join(WORDS[3 + at : 3 + at + PROMPT])} for at in range(count)]
        rewards, engine = [lambda response: len(response) % 2], Scripted(given.mean_length, len(WORDS))
        data = RolloutDataModule(prompts, None, rewards, count, GROUP, max_new_tokens=32768, engine=engine)
        module = RLHFModule(policy, given.algorithm, mini_batches=16, micro_batch_tokens=32768, max_engine_kl=1e9)
        options = {"accelerator": "cpu", "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = RLHFTrainer(Path(name, "run"), max_steps=1, callbacks=[Meter(given.ranks)], **options)
        with patch.object(Actor, "forward", instant_stats), patch.object(Critic, "forward", instant_values):
            trainer.fit(module, datamodule=data)
