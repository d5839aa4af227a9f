"""The callbacks on two real ranks."""

import copy

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy

from lit_rlhf.callbacks import AdaptiveKL, EarlyStop, GradientGuard, Rollback, StepBrake
from lit_rlhf.conditions import Above
from lit_rlhf.parallel.fsdp import local
from tests.callbacks.plain import events_in, fit_plain, plain_module
from tests.parallel.launch import on_ranks, report
from tests.tiny import Run

pytestmark = pytest.mark.slow

STRATEGIES = {
    "ddp": lambda: "ddp",
    "fsdp2": lambda: ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
}


class Shards(Callback):
    """This rank's weights and optimizer state before each step."""

    def __init__(self):
        self.before = {}

    def on_train_batch_start(self, trainer, module, *_):
        states = [state for optimizer in trainer.optimizers for state in optimizer.state.values()]
        tensors = [*module.state_dict().values(), *(value for state in states for value in state.values())]
        self.before[trainer.global_step] = copy.deepcopy([local(tensor) for tensor in tensors])


def rlhf(folder, policy, storage, **options):
    shards, rollback = Shards(), Rollback(Above("step", 4.5, cooldown=9), calm=1, every_steps=2, storage=storage)
    callbacks = [rollback, GradientGuard(), StepBrake(), shards]
    data = {"samples_per_prompt": 4}
    run = Run(folder, policy, {"mini_batches": 2}, data, callbacks, devices=2, checkpoint_every=4, **options)
    return {"shards": shards.before, "kl/engine": run.column("kl/engine") if run.trainer.is_global_zero else []}


def on_each_rank(folder, policy):
    results = {storage: rlhf(folder / storage, policy, storage, max_steps=6) for storage in ("memory", "disk")}
    checkpoint = folder / "memory/checkpoints/step_000004"
    results["resumed"] = rlhf(folder / "resumed", policy, "memory", max_steps=6, ckpt_path=checkpoint)

    for name, strategy in STRATEGIES.items():
        module, shards = plain_module(poison_at=[12], lr=0.01), Shards()
        callbacks = [
            Rollback(when=["loss > 50"], every_steps=5),
            EarlyStop(when=["loss < 0.01"]),
            AdaptiveKL(target=0.02, monitor="kl", attribute="beta"),
            ModelCheckpoint(folder / name),
            shards,
        ]
        options = {"devices": 2, "strategy": strategy(), "max_epochs": 30, "enable_checkpointing": True}
        trainer = fit_plain(folder / name, module, callbacks, **options)
        results[name] = {"shards": shards.before, "beta": module.beta, "steps": trainer.global_step}
    report(folder, results)


@pytest.fixture(scope="module")
def two(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("callback_ranks")
    return folder, on_ranks(on_each_rank, folder, tiny())


@pytest.mark.parametrize("case", ["memory", "disk", "resumed"])
def test_after_a_rollback_each_ranks_weights_and_moments_equal_the_snapshot(two, case):
    folder, results = two
    for result in results:
        snapshot = result["memory"]["shards"][2]
        torch.testing.assert_close(result[case]["shards"][5], snapshot, atol=0, rtol=0)
        assert not torch.equal(result[case]["shards"][4][0], snapshot[0])
    assert [event["step"] for event in events_in(folder / case, "rollback")] == [5]
    assert max(results[0][case]["kl/engine"]) < 1e-8


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_ranks_with_unsynced_metrics_decide_alike(two, strategy):
    folder, (first, second) = two[0], [result[strategy] for result in two[1]]
    rollback, stop = events_in(folder / strategy, "rollback", "stop")

    assert rollback["step"] == 12  # only the second rank saw the bad batch
    for result in (first, second):
        torch.testing.assert_close(result["shards"][12], result["shards"][5], atol=0, rtol=0)
    assert first["steps"] == second["steps"] == stop["step"] < 300
    assert first["beta"] == second["beta"] == pytest.approx(0.3, rel=0.1)  # for the ranks' mean KL
