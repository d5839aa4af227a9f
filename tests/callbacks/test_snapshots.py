"""What a snapshot holds, where it lies, and what happens if it is lost."""

import math
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from lit_rlhf import UsageError, room
from lit_rlhf.callbacks import (
    Rollback,
)
from lit_rlhf.callbacks.hooks import snapshots
from lit_rlhf.callbacks.hooks.snapshot_files import SnapshotFiles
from lit_rlhf.errors import UsageWarning
from lit_rlhf.parallel import background
from lit_rlhf.parallel.background import wait_for_writes
from tests.callbacks.scripted import Scripted, play, rows_of, run


def gradients(*values):
    return {"grad": list(values), "bad": [value > 9 for value in values]}


OPTIMIZERS = [torch.optim.Adam, torch.optim.Adagrad, torch.optim.RMSprop, torch.optim.NAdam]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("weights_only", [False, True])
def test_the_optimizer_goes_back_too_or_else_starts_afresh(tmp_path, optimizer, weights_only):
    callback = Rollback("bad > 0", lr_factor=1, calm=1, every_steps=2, weights_only=weights_only)
    retried = play(tmp_path, [callback], gradients(1, 2, 3, 99, -4), optimizer=optimizer)
    direct = play(tmp_path, [], gradients(-4) if weights_only else gradients(1, 2, -4), optimizer=optimizer)
    assert retried.moves[-1] == pytest.approx(direct.moves[-1])


def test_optimizer_state_that_is_no_tensor_goes_back_too(tmp_path):
    class Counting(torch.optim.SGD):
        def step(self, closure):
            super().step(closure)
            self.state[self.param_groups[0]["params"][0]].setdefault("steps", []).append(1)

    module = play(
        tmp_path, [Rollback("bad > 0", calm=1, every_steps=2)], gradients(1, 1, 1, 99, 99), optimizer=Counting
    )
    assert module.trainer.optimizers[0].state[module.weight] == {"steps": [1, 1]}


def test_gradients_that_were_accumulated_for_the_abandoned_weights_are_dropped(tmp_path):
    rows = iter(rows_of(gradients(99, 2)))
    module = Scripted(lambda step: next(rows))
    run(tmp_path, module, [Rollback("bad > 0", lr_factor=1)], steps=2, accumulate_grad_batches=2)
    assert module.weight == -1


@pytest.mark.parametrize(
    ("options", "memory", "disk", "place"),
    [
        # The weights take 12 bytes, and the trained one's moments 16. Two snapshots must fit twice over.
        ({}, 112, 0, "memory"),
        ({}, 111, 112, "disk"),
        ({}, 111, 111, "GiB of memory .* or .* GiB of disk .*Set weights_only"),
        ({"weights_only": True}, 48, 0, "memory"),
        ({"storage": "disk"}, 999, 999, "disk"),
        ({"storage": "memory"}, 0, 999, "GiB of memory [^G]*$"),
    ],
)
def test_they_go_where_they_fit_in_half_of_the_room_or_are_refused(tmp_path, monkeypatch, options, memory, disk, place):
    monkeypatch.setattr(snapshots, "free_memory", lambda: memory)
    monkeypatch.setattr(snapshots, "free_disk", lambda _: disk)

    def script(step):
        wait_for_writes()
        return {"bad": 0, "grad": len(list(tmp_path.glob("snapshots/*/*/*.pt")))}

    module = Scripted(script)
    if place in ("memory", "disk"):
        run(tmp_path, module, [Rollback("bad > 0", **options)], steps=1)
        assert module.moves == [place == "disk"]
    else:
        with pytest.raises(UsageError, match=place):
            run(tmp_path, module, [Rollback("bad > 0", **options)])


def test_a_containers_limit_counts_against_free_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(room, "_CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon_thp 1\nanon 300\nfile 500\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert room.free_memory() == 700

    (tmp_path / "memory.max").write_text("max\n")
    assert 2**27 < room.free_memory() < math.inf


def resumable(folder, bad=None, steps=4, resume=False, **options):
    """Saves after every step. The snapshot of step 2 is healthy from step 3 on."""
    callbacks = [
        Rollback("bad > 0", **{"calm": 1, "every_steps": 2} | options),
        ModelCheckpoint(folder / "saved", save_last=True, save_top_k=0, every_n_train_steps=1),
    ]
    module, last = Scripted(lambda step: {"bad": step == bad}), folder / "saved/last.ckpt" if resume else None
    return run(folder, module, callbacks, steps=1, max_epochs=steps, ckpt_path=last, enable_checkpointing=True)


def steps_on_disk(folder):
    return sorted(int(path.name.removeprefix("step_")) for path in folder.glob("snapshots/*/step_*"))


@pytest.mark.parametrize("storage", ["memory", "disk"])
def test_the_disk_keeps_what_the_last_two_checkpoints_need(tmp_path, storage):
    resumable(tmp_path, steps=5, storage=storage)
    assert steps_on_disk(tmp_path) == [2, 4]

    resumable(tmp_path, steps=6, resume=True, storage=storage)
    assert steps_on_disk(tmp_path) == [4]


def test_they_are_found_in_a_run_that_was_moved(tmp_path):
    resumable(tmp_path / "old")
    assert resumable((tmp_path / "old").rename(tmp_path / "new"), bad=5, steps=5, resume=True) == 2


def change_a_weight(file):
    weight = torch.load(file, weights_only=True)["weight"].numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(weight, b"garbage!"))


DAMAGES = {
    "garbage": lambda file: file.write_text("garbage"),
    "cut_short": lambda file: file.write_bytes(file.read_bytes()[:-99]),
    "changed": change_a_weight,
    "foreign": lambda file: torch.save({"other": torch.ones(1)}, file),
    "gone": Path.unlink,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_resume_says_if_they_are_damaged_and_falls_back_on_its_own_weights(tmp_path, damage):
    resumable(tmp_path)
    DAMAGES[damage](next(tmp_path.glob("snapshots/*/step_000002/*.pt")))
    with pytest.warns(UsageWarning, match="trusts the resumed weights"):
        assert resumable(tmp_path, bad=6, steps=6, resume=True, storage="disk") == 4


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_rollback_to_a_damaged_file_names_it_and_leaves_the_weights_alone(tmp_path, damage):
    def script(step):
        if step == 4:
            wait_for_writes()
            DAMAGES[damage](next(tmp_path.glob("snapshots/*/step_000002/*.pt")))
        return {"bad": step == 4}

    module = Scripted(script)
    with pytest.raises(UsageError, match=r"Rollback cannot read its snapshot .*step_000002"):
        run(tmp_path, module, [Rollback("bad > 0", calm=1, every_steps=2, storage="disk")])
    assert (module.clock, module.weight) == (4, -4)


def test_one_that_is_added_at_a_resume_can_go_back_to_the_resumed_weights(tmp_path):
    first = Scripted(lambda step: {})
    run(tmp_path, first, [], steps=4)
    first.trainer.save_checkpoint(tmp_path / "four.ckpt")

    callback = Rollback("bad > 0", calm=1, every_steps=2, retries=0, storage="disk")
    second = Scripted(lambda step: {"bad": step == 6})
    assert run(tmp_path, second, [callback], steps=4, max_epochs=2, ckpt_path=tmp_path / "four.ckpt") == 4


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "snapshots").write_text("a file")
    with pytest.raises(UsageError, match=r"Rollback cannot write .*snapshots"):
        play(tmp_path, [Rollback("bad > 0", storage="disk")], {"bad": [0]})


class HeldSnapshot:
    """Holds back the write of step 2's snapshot, until training waits for it."""

    def __init__(self, monkeypatch, failure=None):
        self.released, self.tensors = threading.Event(), []
        save, finish = torch.save, SnapshotFiles.finish

        def held_save(tensors, file, *args, **kwargs):
            if "step_000002" in str(file):
                self.tensors = list(tensors.values())
                assert self.released.wait(120)
                if failure:
                    file.touch()
                    raise failure
            save(tensors, file, *args, **kwargs)

        def release_and_finish(files, folder):
            if files.is_writing(folder) and folder.endswith("step_000002"):
                self.released.set()
            finish(files, folder)

        monkeypatch.setattr(torch, "save", held_save)
        monkeypatch.setattr(SnapshotFiles, "finish", release_and_finish)


@pytest.mark.parametrize("has_room", [True, False])
def test_training_goes_on_while_one_is_written_and_a_rollback_waits_for_it(tmp_path, monkeypatch, has_room):
    held, was_written = HeldSnapshot(monkeypatch), []
    monkeypatch.setattr(background, "free_memory", lambda: 2**30 * has_room)

    def script(step):
        was_written.append(held.released.is_set())
        return {"bad": step == 4}

    module = Scripted(script)
    run(tmp_path, module, [Rollback("bad > 0", calm=1, every_steps=2, storage="disk")], steps=4)

    assert was_written == [False, False, not has_room, not has_room]
    assert (module.clock, module.weight) == (2, -2)
    assert {tensor.untyped_storage().nbytes() == 0 for tensor in held.tensors} == {has_room}  # the copy is freed


@pytest.mark.parametrize("storage", ["memory", "disk"])
def test_lightnings_own_checkpoint_waits_for_the_ones_that_it_names(tmp_path, monkeypatch, storage):
    HeldSnapshot(monkeypatch)
    save, found = TorchCheckpointIO.save_checkpoint, []

    def look_and_save(io, checkpoint, *args, **kwargs):
        found.append(len(list(tmp_path.glob("snapshots/*/step_000002/*.pt"))))
        save(io, checkpoint, *args, **kwargs)

    monkeypatch.setattr(TorchCheckpointIO, "save_checkpoint", look_and_save)
    resumable(tmp_path, steps=3, storage=storage)
    assert found[:3] == [0, 0, 1]


def test_a_write_that_fails_in_the_background_ends_the_run_and_leaves_no_draft(tmp_path, monkeypatch):
    HeldSnapshot(monkeypatch, failure=OSError("No space left on device"))
    with pytest.raises(UsageError, match=r"Rollback cannot write .*step_000002.*No space left"):
        play(tmp_path, [Rollback("bad > 0", calm=1, every_steps=2, storage="disk")], {"bad": [0] * 6})
    assert not list(tmp_path.glob("snapshots/*/step_000002/*"))


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


def test_loading_one_runs_no_code(tmp_path):
    resumable(tmp_path)
    torch.save({"weight": Payload(tmp_path / "ran")}, next(tmp_path.glob("snapshots/*/step_000002/*.pt")))
    with pytest.warns(UsageWarning, match="trusts the resumed weights"):
        resumable(tmp_path, steps=5, resume=True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("storage", "needed"), [("memory", 2 * 112), ("disk", 6 * 112)])
def test_a_nodes_ranks_share_its_memory_and_all_ranks_the_disk(tmp_path, monkeypatch, storage, needed):
    def open_with(free, others_fit=True):
        six = SimpleNamespace(world_size=lambda: 6, on_rank_zero=lambda work: work())
        six.gather = lambda work: [work(), others_fit]
        monkeypatch.setattr(snapshots, "ranks", six)
        monkeypatch.setattr(snapshots, f"free_{storage}", lambda *_: free)
        trainer = SimpleNamespace(lightning_module=Scripted(None), num_devices=2, default_root_dir=str(tmp_path))
        snapshots.SnapshotStore("Rollback", with_optimizer=True, storage=storage).open(trainer, count=2)

    open_with(needed)
    for lacking in ({"free": needed - 1}, {"free": needed, "others_fit": False}):
        with pytest.raises(UsageError, match="over half of what is free"):
            open_with(**lacking)


def test_one_that_another_callbacks_rollback_outdates_leaves_the_disk(tmp_path):
    callbacks = [Rollback("bad > 1", calm=1, every_steps=1, storage="disk"), Rollback("bad > 0", every_steps=99)]
    play(tmp_path, callbacks, {"bad": [0, 0, 0, 1, 0]})
    assert steps_on_disk(tmp_path) == []
