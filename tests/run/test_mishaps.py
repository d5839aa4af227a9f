"""What happens to a long run. No finished iteration is lost, and a healthy run goes on."""

import itertools
import logging
import shutil
import threading
from dataclasses import replace

import pytest
import torch
from lightning.pytorch import Callback

from lit_rlhf import UsageError
from lit_rlhf.callbacks import EarlyStop, Leash, Rollback
from lit_rlhf.callbacks.hooks import snapshots
from lit_rlhf.conditions import Drop
from lit_rlhf.engines import TorchEngine
from lit_rlhf.rewards import Reward
from lit_rlhf.run import resource_monitor
from tests.parallel.launch import on_ranks, report
from tests.tiny import PROMPTS, CrashAt, CrashError, Run, read_metrics, variety

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::lit_rlhf.errors.UsageWarning")]
ROWS = [{"prompt": " ".join(letters), "answer": "b"} for letters in itertools.product("abcdef", repeat=2)]


class Breaks(Reward):
    def __init__(self, at=None, rank=0):
        super().__init__("variety")
        self.at, self.rank = at, rank

    def __call__(self, samples):
        is_here = not torch.distributed.is_initialized() or torch.distributed.get_rank() == self.rank
        if self.progress.global_step == self.at and is_here:
            raise KeyError("gone")
        return [variety(sample.response) for sample in samples]


class RunsOutOfMemory(Callback):
    def on_before_backward(self, trainer, module, loss):
        if trainer.global_step == 3:
            raise torch.OutOfMemoryError


def options(reward=None, **more):
    return {"data": {"rewards": [reward or Breaks()], "normalize_scores": True}, "max_steps": 5} | more


@pytest.mark.parametrize(
    "mishap", [options(Breaks(at=3)), options(callbacks=[RunsOutOfMemory()])], ids=["a reward", "the backward pass"]
)
def test_an_error_saves_the_last_whole_iteration_and_the_resume_is_exact(fit, tmp_path, mishap):
    with pytest.raises((KeyError, torch.OutOfMemoryError)):
        fit(folder=tmp_path / "run", **mishap)
    assert (tmp_path / "run/checkpoints/step_000003").exists()

    resumed, unbroken = fit(folder=tmp_path / "run", ckpt_path="last", **options()), fit(**options())
    assert read_metrics(resumed.folder, without_times=True) == read_metrics(unbroken.folder, without_times=True)


class RaisesIn(Callback):
    """It also logs a metric at the batch's end, which belongs in that step's row."""

    def __init__(self, hook=None, step=None):
        self.hook, self.step = hook, step

    def on_train_batch_end(self, trainer, module, *_):
        module.log("mine", float(trainer.global_step))
        self.reach("on_train_batch_end", trainer)

    def on_validation_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 1:
            self.reach("on_validation_batch_start", trainer)

    def on_validation_end(self, trainer, module):
        self.reach("on_validation_end", trainer)

    def reach(self, hook, trainer):
        if (hook, trainer.global_step) == (self.hook, self.step):
            raise CrashError


def validated(reward=None, callback=None, **more):
    """An epoch is 2 iterations, and a validation 2 batches."""
    data = {"val_files": PROMPTS, "rewards": [Breaks()], "val_rewards": [reward or Breaks()]}
    return {"data": data, "callbacks": [callback or RaisesIn()], "max_steps": 5, "val_check_interval": 3} | more


def records(folder):
    texts = {str(file.relative_to(folder)): file.read_text() for file in folder.glob("*/step_*.jsonl")}
    return read_metrics(folder, without_times=True), texts


@pytest.mark.parametrize(
    ("hook", "step", "schedule"),
    [
        ("on_train_batch_end", 1, {}),
        ("on_train_batch_end", 3, {}),
        ("on_train_batch_end", 2, {"val_check_interval": 2}),
        ("on_train_batch_end", 2, {"val_check_interval": 1.0, "max_steps": -1, "max_epochs": 2}),
        ("on_validation_batch_start", 3, {}),
        ("on_validation_end", 2, {"val_check_interval": 2}),
        ("a reward", 3, {}),
        ("a reward", 2, {"val_check_interval": 1.0, "max_steps": -1, "max_epochs": 2}),
    ],
    ids=str,
)
def test_an_error_after_the_updates_costs_neither_the_row_nor_the_validation(fit, tmp_path, hook, step, schedule):
    reward = Breaks(at=step if hook == "a reward" else None)
    with pytest.raises((CrashError, KeyError)):
        fit(folder=tmp_path / "run", **validated(reward, RaisesIn(hook, step), **schedule))
    assert (tmp_path / f"run/checkpoints/step_{step:06d}").exists()

    resumed = fit(folder=tmp_path / "run", ckpt_path="last", **validated(**schedule))
    unbroken = fit(**validated(**schedule))
    assert records(resumed.folder) == records(unbroken.folder)
    assert resumed.column("mine") == resumed.column("step")[1:]


def test_a_failed_last_validation_is_named_by_the_resume(fit, tmp_path):
    with pytest.raises(KeyError):
        fit(folder=tmp_path / "run", **validated(Breaks(at=2), max_steps=2))
    saved = torch.load(tmp_path / "run/checkpoints/step_000002/trainer.pt")
    assert saved["callbacks"]["Unfinished"] == {"owes_validation": True}  # the key that older checkpoints have
    with pytest.warns(UserWarning, match="last iteration, 2, without its validation.*lit-rlhf validate"):
        fit(folder=tmp_path / "run", ckpt_path="last", **validated(max_steps=2))
    assert (tmp_path / "run/policy").exists()


def test_weights_that_are_half_way_through_an_iteration_are_not_saved(fit, tmp_path):
    with pytest.raises(CrashError):
        fit(folder=tmp_path / "run", callbacks=[CrashAt(2)])
    assert not (tmp_path / "run/checkpoints").exists()
    assert fit(folder=tmp_path / "run", ckpt_path="last").column("step") == [1, 2]  # as a requeued job must


def test_nor_is_a_rollback_that_fails_half_way(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "_restore_state", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit(folder=tmp_path / "run", callbacks=[Rollback("step > 1")])
    assert not (tmp_path / "run/checkpoints").exists()


def on_each_rank(folder, policy):
    with pytest.raises(UsageError) as caught:
        Run(folder / "run", policy, **options(Breaks(at=3, rank=1), devices=2))
    report(folder, str(caught.value))


def test_a_reward_that_raises_on_one_rank_saves_the_run_on_all(tmp_path, tiny):
    for message in on_ranks(on_each_rank, tmp_path, tiny()):
        assert "On rank 1, the reward 'variety' raised KeyError" in message
    assert len(list(tmp_path.glob("run/checkpoints/step_000003/*.distcp"))) == 2


def test_a_run_whose_checkpoints_are_gone_is_refused_and_keeps_its_history(fit, tmp_path):
    with pytest.raises(CrashError):
        fit(folder=tmp_path / "run", callbacks=[CrashAt(3)], max_steps=9, checkpoint_every=1)
    shutil.rmtree(tmp_path / "run/checkpoints")

    with pytest.raises(UsageError, match="wrote checkpoints that are now gone"):
        fit(folder=tmp_path / "run", ckpt_path="last")
    assert len(read_metrics(tmp_path / "run")) == 2


class Slips(TorchEngine):
    def __init__(self, batches):
        super().__init__()
        self.slips, self.batches = batches, itertools.count(1)

    def generate(self, requests, sampling):
        return super().generate(requests, replace(sampling, temperature=0.5 if next(self.batches) in self.slips else 1))


@pytest.mark.parametrize("mini_batches", [1, 2])
def test_one_high_engine_kl_costs_one_batch(fit, mini_batches):
    model = {"algorithm": "grpo", "mini_batches": mini_batches}
    with pytest.warns(UserWarning, match="disagree.*Nothing is learnt from this batch"):
        run = fit(model=model, data={"engine": Slips([2]), "rewards": [variety]}, max_steps=3)
    assert [kl > 1e-9 for kl in run.column("kl/step")] == [True, False, True]


def test_a_lasting_one_ends_the_run_saved(fit, tmp_path):
    with pytest.raises(UsageError, match=r"disagree.*missed a weight update.*Iteration 4 is saved"):
        fit(folder=tmp_path / "run", data={"engine": Slips(range(2, 99))}, max_steps=50)
    assert fit(folder=tmp_path / "run", ckpt_path="last", max_steps=5).column("step") == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("column", ["prompt", "answer", "tests"])
def test_one_edited_row_counts_as_other_files(fit, tmp_path, column):
    def run(rows, steps, **more):
        guard = [Rollback(Drop("reward/score"))]
        return fit(
            folder=tmp_path, data={"train_files": rows}, callbacks=guard, ckpt_path="last", max_steps=steps, **more
        )

    edited = [row | {column: "c"} if at == 7 else row for at, row in enumerate(ROWS)]
    run(ROWS, 2)
    with pytest.raises(UsageError, match="train_files has changed"):
        run(edited, 3, max_epochs=1)
    with pytest.warns(UserWarning, match="train_files has changed"):
        assert [event["cause"] for event in run(edited, 3).events] == ["prompts"]


def guards(**options):
    return [
        Rollback("kl/ref > 9", calm=1, **options),
        EarlyStop("kl/ref > 9", best="reward/score", calm=1, **options),
        Leash("step > 0", **options),
    ]


def test_a_resume_takes_any_change_to_the_callbacks_and_a_move_of_the_folder(fit, tmp_path, usage_warnings):
    changes = [guards(), guards(warn_only=True), guards(), [Rollback(Drop("reward/score"), weights_only=True)], []]
    model, folder = {"use_reference": True}, tmp_path / "0"
    for number, callbacks in enumerate(changes, 1):
        run = fit(
            folder=folder, model=model, callbacks=callbacks, ckpt_path="last", max_steps=3 * number, checkpoint_every=1
        )
        folder = folder.rename(tmp_path / str(number))

    assert run.trainer.global_step == 15 and not [text for text in usage_warnings() if "snapshot" in text]


def test_resuming_a_run_that_rollback_ended_says_what_to_change(fit):
    folder = fit(callbacks=[Rollback("step > 0", retries=1)], max_steps=9).folder
    with pytest.warns(UserWarning, match="no retries.*raise `retries`.*lift_remedies"):
        fit(folder=folder, callbacks=[Rollback("step > 9", retries=1)], ckpt_path="last", max_steps=3)


def test_a_reward_that_hangs_is_named(fit, monkeypatch):
    told, messages = threading.Event(), []

    class Hangs(Breaks):
        def __call__(self, samples):
            assert self.progress.global_step == 0 or told.wait(600)
            return super().__call__(samples)

    def listen(record):
        if "It is in a reward" in record.getMessage():
            messages.append(record.getMessage())
            told.set()

    monkeypatch.setattr(resource_monitor, "LEAST_SILENCE", 0.2)
    monkeypatch.setattr(logging.getLogger("lit_rlhf"), "filters", [listen])
    fit(data={"rewards": [Hangs()]})
    assert "Rank 0 has got no further" in messages[0] and "test_mishaps.py" in messages[0]
