"""A checkpoint is whole or absent, runs no code, and says what is wrong with it."""

import os
import pickle
import random
import re
import resource
import shutil

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from torch.distributed.checkpoint import FileSystemWriter
from torch.distributed.checkpoint.metadata import TensorProperties

from lit_rlhf import UsageError
from lit_rlhf.callbacks import Rollback
from lit_rlhf.conditions import Above
from lit_rlhf.parallel.background import wait_for_writes
from lit_rlhf.parallel.storage import read_tensors, write_tensors
from lit_rlhf.rewards import Reward
from tests.tiny import Run, read_jsonl, write_jsonl


def names(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny):
    return Run(tmp_path_factory.mktemp("finished"), tiny(), checkpoint_every=1).folder


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


class FillsDisk(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 1:
            wait_for_writes()
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))

    def on_exception(self, *_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.getrlimit(resource.RLIMIT_FSIZE)[1],) * 2)


@pytest.mark.parametrize("max_steps", [2, 3], ids=["the last", "in the background"])
def test_a_full_disk_keeps_the_checkpoint_before_and_leaves_no_draft(fit, tmp_path, max_steps):
    with pytest.raises(UsageError, match=r"Cannot write .*step_000002.*File too large"):
        fit(folder=tmp_path, max_steps=max_steps, checkpoint_every=1, keep_checkpoints=1, callbacks=[FillsDisk()])
    assert names(tmp_path) == ["step_000001"]

    assert fit(folder=tmp_path, ckpt_path="last", keep_checkpoints=1).column("step") == [1, 2]
    assert names(tmp_path) == ["step_000002"]


def test_what_a_killed_save_left_is_refused_by_name_and_then_cleared(fit, folder):
    draft = (folder / "checkpoints/step_000002").rename(folder / "checkpoints/.step_000002.partial")
    (draft / "trainer.pt").unlink()
    with pytest.raises(UsageError, match="not a whole checkpoint"):
        fit(ckpt_path=draft)

    assert fit(folder=folder, ckpt_path="last", max_steps=3).column("step") == [1, 2, 3]
    assert names(folder) == ["step_000001", "step_000003"]


def flip(file):
    content = bytearray(file.read_bytes())
    for at in range(len(content) // 2, len(content) // 2 + 3000):
        content[at] ^= 1
    file.write_bytes(content)


def cut(file):
    os.truncate(file, file.stat().st_size // 2)


@pytest.mark.parametrize("damage", [flip, cut, os.unlink])
@pytest.mark.parametrize("file", ["__0_0.distcp", ".metadata"])
def test_damage_is_found_and_the_error_names_the_way_back(fit, folder, file, damage):
    damage(folder / "checkpoints/step_000002" / file)
    before = (folder / "metrics.csv").read_text()
    with pytest.raises(UsageError, match=r"damaged.*Move step_000002 away.*resumes from step_000001"):
        fit(folder=folder, ckpt_path="last", max_steps=3)
    assert (folder / "metrics.csv").read_text() == before


def test_the_way_back_works(fit, folder):
    flip(folder / "checkpoints/step_000002/trainer.pt")
    with pytest.raises(UsageError, match="Move step_000002 away"):
        fit(folder=folder, ckpt_path="last")
    (folder / "checkpoints/step_000002").rename(folder / "damaged")
    assert fit(folder=folder, ckpt_path="last", max_steps=3).column("step") == [1, 2, 3]


@pytest.mark.parametrize(("lost", "advice"), [("step_000002", "Move step_000002 away"), ("step_*", "no trainer.pt")])
def test_a_checkpoint_that_lost_a_file_is_neither_passed_over_nor_removed(fit, folder, lost, advice):
    shutil.rmtree(folder / "policy")
    for file in folder.glob(f"checkpoints/{lost}/trainer.pt"):
        file.unlink()
    before = (folder / "metrics.csv").read_text()
    with pytest.raises(UsageError, match=advice):
        fit(folder=folder, ckpt_path="last", max_steps=3)
    assert names(folder) == ["step_000001", "step_000002"] and (folder / "metrics.csv").read_text() == before


def test_a_run_folder_in_place_of_a_checkpoint_gets_its_newest(fit, finished):
    with pytest.raises(UsageError, match=r"Did you mean .*checkpoints/step_000002\?"):
        fit(ckpt_path=finished)


@pytest.mark.parametrize("cause", ["do not make up the whole", "share a place"])
def test_an_index_that_would_load_wrong_weights_is_refused(tmp_path, cause):
    write_tensors({"a": torch.ones(3, 4), "b": torch.zeros(3, 4)}, FileSystemWriter(tmp_path))
    index = pickle.loads((tmp_path / ".metadata").read_bytes())
    first, second = index.storage_data.values()
    if cause == "share a place":
        second.offset = first.offset
    else:
        index.state_dict_metadata["a"].chunks[0].sizes = torch.Size([2, 4])
    (tmp_path / ".metadata").write_bytes(pickle.dumps(index))

    with pytest.raises(UsageError, match=f"damaged index.*{cause}"):
        read_tensors(tmp_path, "")


def test_an_index_that_swaps_two_weights_is_refused_by_its_checksum(fit, folder):
    file = folder / "checkpoints/step_000002/.metadata"
    index = pickle.loads(file.read_bytes())
    first, second = (place for key, place in index.storage_data.items() if re.match(r"actor.*ln_1.weight", key.fqn))
    first.offset, second.offset = second.offset, first.offset
    file.write_bytes(pickle.dumps(index))

    with pytest.raises(UsageError, match=r"damaged index.*checksum. Move step_000002 away"):
        fit(folder=folder, ckpt_path="last", max_steps=3)


def test_an_index_with_a_later_torchs_fields_is_read(tmp_path, monkeypatch):
    fields = TensorProperties.__getstate__
    with monkeypatch.context() as patch:
        patch.setattr(TensorProperties, "__getstate__", lambda self: (*fields(self), (4, 1)))
        write_tensors({"a": torch.ones(3, 4)}, FileSystemWriter(tmp_path))
    assert read_tensors(tmp_path, "")["a"].sum() == 12


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    ("in_index", "cause"), [(True, "mkdir, which no checkpoint needs"), (False, "more than tensors and plain values")]
)
def test_loading_runs_no_code(fit, folder, in_index, cause):
    checkpoint, payload = folder / "checkpoints/step_000002", MakesFolder(folder / "ran")
    if in_index:
        (checkpoint / ".metadata").write_bytes(pickle.dumps(payload))
    change = {"index_checksum": None} if in_index else {"step": payload}
    torch.save(torch.load(checkpoint / "trainer.pt") | change, checkpoint / "trainer.pt")
    with pytest.raises(UsageError, match=cause):
        fit(folder=folder, ckpt_path="last")
    assert not (folder / "ran").exists()


def test_a_later_format_is_refused(fit, folder):
    path = folder / "checkpoints/step_000002/trainer.pt"
    torch.save(torch.load(path) | {"format_version": 2}, path)
    with pytest.raises(UsageError, match="format version 2; this lit-rlhf reads 1"):
        fit(folder=folder, ckpt_path="last")


class Scripted(Reward, Callback):
    """The validation score of each iteration."""

    def __init__(self, scores):
        super().__init__("scripted")
        self.scores = scores

    def on_validation_start(self, trainer, module):
        self.now = self.scores[trainer.global_step]

    def __call__(self, samples):
        return [self.now] * len(samples)


def validated(scores, *callbacks):
    reward = Scripted(scores)
    data = {"val_files": [{"prompt": "m m m"}], "val_rewards": [reward]}
    return {"data": data, "callbacks": [reward, *callbacks], "val_check_interval": 1, "keep_checkpoints": 1}


def test_the_best_stays_beside_the_last_also_over_a_resume(fit):
    scores = [0.9, 0.2, 0.7, 0.3, 0.5, 0.6]
    folder = fit(max_steps=3, **validated(scores)).folder
    fit(folder=folder, ckpt_path="last", max_steps=5, **validated(scores))

    assert names(folder) == ["best", "step_000002", "step_000005"]
    assert (folder / "checkpoints/best").resolve().name == "step_000002"


def test_a_best_that_was_rolled_back_is_given_up(fit):
    folder = fit(max_steps=4, **validated([0.1, 1.0, 1.0, 0.3, 0.2], Rollback(Above("step", 1.5, cooldown=99)))).folder
    assert (folder / "checkpoints/best").resolve().name == "step_000003"


class Draws(Callback):
    def __init__(self):
        self.drawn = []

    def on_train_batch_start(self, *_):
        self.drawn.append((random.random(), np.random.rand(), float(torch.rand(()))))


def test_the_global_random_streams_go_on(fit):
    unbroken, resumed = Draws(), Draws()
    folder = fit(callbacks=[unbroken], max_steps=2, checkpoint_every=1).folder
    fit(callbacks=[resumed], max_steps=2, ckpt_path=folder / "checkpoints/step_000001")
    assert resumed.drawn == unbroken.drawn[1:]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seed": 1}, "seed_everything was 0"),
        ({"model": {"lora_rank": 2}}, "model.lora_rank was None"),
        ({"data": {"prompts_per_iteration": 2}, "max_epochs": 2}, "data.prompts_per_iteration has changed"),
        ({"data": {"shuffle": False}, "max_epochs": 2}, "data.shuffle has changed"),
    ],
)
def test_what_cannot_change_on_a_resume_is_refused_by_name(fit, folder, change, cause):
    with pytest.raises(UsageError, match=cause):
        fit(folder=folder, ckpt_path="last", max_steps=3, **change)


def test_what_can_change_takes_effect(fit, folder):
    model, data = {"kl_coef": 0.3, "critic_lr": 0.02}, {"prompts_per_iteration": 2, "max_new_tokens": 1}
    run = fit(folder=folder, ckpt_path="last", max_steps=6, model=model, data=data)

    assert run.column("step") == [1, 2, 3, 4, 5, 6]
    changed = [run.column(name)[2:] for name in ("kl/coef", "critic/lr", "response/count", "response/length")]
    assert changed == [pytest.approx([value] * 4) for value in (0.3, 0.02, 2, 1)]


def test_other_prompts_are_taken_from_their_start(fit, folder):
    prompts = [" ".join("abc"[: 1 + row % 3] + "m" * row) for row in range(12)]
    data = {"train_files": write_jsonl(folder.parent / "new.jsonl", prompts)}
    with pytest.warns(UserWarning, match="data.train_files has changed"):
        fit(folder=folder, ckpt_path="last", max_steps=5, data=data)

    seen = [row["prompt"] for step in (3, 4, 5) for row in read_jsonl(folder / f"rollouts/step_00000{step}.jsonl")]
    assert sorted(seen) == sorted(prompts)
