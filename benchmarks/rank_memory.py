"""What a rank holds, and its peak while loading, saving and sending weights, on one rank and on several.

python -m benchmarks.rank_memory --policy HuggingFaceTB/SmolLM2-135M-Instruct --ranks 1 4 [--stages 4]
"""

import argparse
import json
import os
import re
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback

from lit_rlhf import RLHFModule, RLHFTrainer, RolloutDataModule, ShardedStrategy
from lit_rlhf.engines import Completion, Engine
from lit_rlhf.parallel.fsdp import local
from tests.parallel.launch import finish, fork
from tests.tiny import PROMPTS


class Sink(Engine):
    """Takes the weights as vLLM does, and keeps none, so that the sampler's own copy stays out of the figures."""

    def start(self, *_: Any) -> None:
        pass

    def load_weights(self, weights: Any) -> None:
        deque(weights.saved(), maxlen=0)

    def generate(self, requests: Any, sampling: Any) -> list[Completion]:
        return [Completion((5, 6, 7), (0.0,) * 3, "length") for _ in requests]


def anonymous_bytes() -> int:
    """Resident memory, less the pages of mapped files, which the kernel shares among ranks and may drop."""
    return 1024 * int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0])


@contextmanager
def passing_peak(figures: dict[str, float], name: str) -> Iterator[None]:
    """The most that the process held, beyond what it holds before or after."""
    readings, done = [anonymous_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            readings.append(anonymous_bytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    yield
    done.set()
    watcher.join()
    readings.append(anonymous_bytes())
    figures[name] = max(readings) - max(readings[0], readings[-1])
    figures[f"{name}, kept"] = readings[-1] - readings[0]


class Measure(Callback):
    def __init__(self, figures: dict[str, float], folder: Path) -> None:
        self.figures, self.folder = figures, folder

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        moments = [moment for state in optimizer.state.values() for moment in state.values()]
        tensors = [*parameters, *(p.grad for p in parameters), *moments, *module.reference.parameters()]
        storages = (local(tensor.detach()).untyped_storage() for tensor in tensors)
        self.figures["whole model"] = 4 * sum(parameter.numel() for parameter in parameters)
        self.figures["held"] = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def on_train_end(self, trainer: Any, module: Any) -> None:
        with passing_peak(self.figures, "saving a checkpoint"):
            trainer.save_checkpoint(self.folder / "checkpoint")
        with passing_peak(self.figures, "loading a checkpoint"):
            checkpoint = trainer.strategy.load_checkpoint(self.folder / "checkpoint")
            trainer.strategy.load_model_state_dict(checkpoint)
            trainer.strategy.load_optimizer_state_dict(checkpoint)
        with passing_peak(self.figures, "saving the policy"):
            module.save_policy(self.folder / "saved")
        with passing_peak(self.figures, "sending weights"):
            Sink().load_weights(module.policy_weights())


def on_each_rank(policy: str, ranks: int, stages: int, folder: Path) -> None:
    figures: dict[str, float] = {}

    class Watched(RLHFModule):
        def configure_model(self) -> None:
            with passing_peak(figures, "loading the models"):
                super().configure_model()

    options = {"prompts_per_iteration": 2, "samples_per_prompt": 2, "max_new_tokens": 3}
    data = RolloutDataModule(PROMPTS, rewards=[lambda prompt, response: len(prompt)], engine=Sink(), **options)
    layout = {"devices": ranks, "strategy": ShardedStrategy(pipeline_parallel_size=stages) if ranks > 1 else "auto"}
    trainer = RLHFTrainer(folder / "run", max_steps=1, callbacks=[Measure(figures, folder)], **layout)
    trainer.fit(Watched(policy, "grpo", max_engine_kl=1e9), datamodule=data)
    (folder / f"{trainer.global_rank}.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    from benchmarks import rank_memory  # by name, so that the ranks can import it

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--stages", type=int, default=1, help="pipeline_parallel_size, on several ranks")
    arguments = parser.parse_args()
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that freed tensors go back to the system at once
    for count in arguments.ranks:
        with tempfile.TemporaryDirectory() as name:
            given = arguments.policy, count, arguments.stages, Path(name)
            codes = finish(fork(rank_memory.on_each_rank, *given, ranks=count), 3600)
            assert codes == [0] * count
            by_rank = [json.loads(file.read_text()) for file in Path(name).glob("*.json")]
        print(f"{count} ranks, the highest of each, in MiB:")
        for figure in by_rank[0]:
            print(f"  {figure:<28}{max(each[figure] for each in by_rank) / 2**20:8.0f}", flush=True)
