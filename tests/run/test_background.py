"""Training goes on while a checkpoint is written, and the checkpoint is still that of its iteration."""

import errno
import signal
import threading

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.checkpoint import FileSystemWriter

from lit_rlhf import UsageError
from lit_rlhf.callbacks import Rollback
from lit_rlhf.parallel import background, checkpoints, ranks
from lit_rlhf.parallel.background import is_writing, wait_for_writes
from lit_rlhf.parallel.checkpoints import read_trainer_state
from lit_rlhf.parallel.fsdp import changing_state, whole
from lit_rlhf.parallel.storage import read_tensors
from tests.parallel.launch import on_ranks, report
from tests.tiny import CrashAt, CrashError, Run, variety

pytestmark = pytest.mark.slow

LEARNING = {"data": {"rewards": [variety]}, "checkpoint_every": 2, "keep_checkpoints": 1}


def on_disk(folder):
    """The checkpoints that have their names, and the one that is marked as the last."""
    mark = folder / "last_checkpoint.txt"
    return sorted(path.name for path in folder.glob("checkpoints/step_*")), mark.read_text().strip()


def only(step):
    return [f"step_{step:06d}"], f"step_{step:06d}"


class HoldsWrite(Callback):
    """The last rank's write of one checkpoint waits for the end of iteration `until`, or for training to wait."""

    def __init__(self, patch, step, until=None, failure=None):
        self.step, self.until, self.released = step, until, threading.Event()
        self.seen, self.held, self.steps = {}, [], []
        write, finish = FileSystemWriter.write_data, checkpoints.FolderCheckpoints.finish_saving

        def held_write(writer, plan, planner):
            if f"step_{step:06d}" in str(writer.path) and ranks.rank() == ranks.world_size() - 1:
                self.held = list(planner.state_dict.values())
                assert threading.current_thread() is threading.main_thread() or self.released.wait(300)
                if failure:
                    raise failure
            return write(writer, plan, planner)

        def release_and_finish(strategy, wait=True):
            if wait and strategy.lightning_module.global_step > step:
                self.released.set()
            finish(strategy, wait)

        patch.setattr(FileSystemWriter, "write_data", held_write)
        patch.setattr(checkpoints.FolderCheckpoints, "finish_saving", release_and_finish)
        patch.setattr(checkpoints, "wait_for_writes", lambda: (self.released.set(), wait_for_writes()))

    def state_dict(self):
        return {"steps": self.steps}  # which later iterations add to

    def on_train_batch_end(self, trainer, module, *_):
        step, folder = trainer.global_step, trainer.run_folder.path
        self.steps.append(step)
        if step == self.step:
            state = changing_state(module)
            for optimizer in trainer.optimizers:
                state |= trainer.strategy.optimizer_state(optimizer)
            self.tensors = {name: whole(tensor).clone() for name, tensor in state.items()}
        self.seen[step] = ranks.on_rank_zero(lambda: on_disk(folder))
        if step == self.until:
            self.released.set()
            wait_for_writes()
            self.seen["written"] = on_disk(folder)

    def require_saved(self, folder):
        checkpoint = folder / f"checkpoints/step_{self.step:06d}"
        torch.testing.assert_close(read_tensors(checkpoint, ""), self.tensors, atol=0, rtol=0)
        assert read_trainer_state(checkpoint)["callbacks"]["HoldsWrite"] == {"steps": list(range(1, self.step + 1))}


def held_for_an_iteration(folder, policy, patch, **options):
    holds = HoldsWrite(patch, step=4, until=5)
    with pytest.raises(CrashError):
        Run(folder, policy, callbacks=[holds, CrashAt(6)], max_steps=9, **LEARNING | options)
    holds.require_saved(folder)
    return holds


def test_training_goes_on_and_the_checkpoint_takes_over_as_soon_as_it_is_whole(tmp_path, tiny, monkeypatch):
    holds = held_for_an_iteration(tmp_path, tiny(), monkeypatch)

    assert (holds.seen[5], holds.seen["written"]) == (only(2), only(4))
    assert {tensor.untyped_storage().nbytes() for tensor in holds.held} == {0}  # the copy is freed


def test_without_room_for_a_copy_training_waits(tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(background, "free_memory", lambda: 1000)
    assert held_for_an_iteration(tmp_path, tiny(), monkeypatch).seen[5] == only(4)


class AtThree(Callback):
    def __init__(self, act):
        self.act = act

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 3:
            assert is_writing()
            self.act(trainer)


def test_an_error_in_a_later_iteration_leaves_it_whole(fit, tmp_path, monkeypatch):
    holds = HoldsWrite(monkeypatch, step=2)
    with pytest.raises(CrashError):
        fit(folder=tmp_path, callbacks=[holds, CrashAt(4)], max_steps=9, **LEARNING)

    assert holds.seen[3] == ([], "none") and on_disk(tmp_path) == only(2)
    holds.require_saved(tmp_path)


def test_a_signal_finds_it_finished(fit, tmp_path, monkeypatch):
    holds, signals = HoldsWrite(monkeypatch, step=2), AtThree(lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        fit(folder=tmp_path, callbacks=[holds, signals], max_steps=9, **LEARNING | {"keep_checkpoints": 2})

    assert on_disk(tmp_path) == (["step_000002", "step_000003"], "step_000003")
    holds.require_saved(tmp_path)


def test_a_users_own_save_finds_it_finished_and_is_whole_when_it_returns(fit, tmp_path, monkeypatch):
    def save(trainer):
        trainer.save_checkpoint(tmp_path / "own")
        found.append((on_disk(tmp_path), read_trainer_state(tmp_path / "own")["global_step"]))

    found, lightnings = [], ModelCheckpoint(tmp_path / "lightning", "{step}", every_n_train_steps=4)
    fit(folder=tmp_path, callbacks=[HoldsWrite(monkeypatch, 2), AtThree(save), lightnings], max_steps=5, **LEARNING)

    assert found == [(only(2), 3)] and on_disk(tmp_path) == only(5)
    assert read_trainer_state(tmp_path / "lightning/step=4.ckpt")["global_step"] == 4


def with_a_full_disk(folder, policy, patch, **options):
    holds = HoldsWrite(patch, step=4, until=5, failure=OSError(errno.ENOSPC, "No space left on device"))
    with pytest.raises(UsageError, match=r"Cannot write .*step_000004.*No space left on device$"):
        Run(folder, policy, callbacks=[holds], max_steps=9, **LEARNING | options)
    return holds.steps[-1], on_disk(folder), [path.name for path in folder.glob("checkpoints/.*")]


def test_a_write_that_fails_ends_the_run_and_keeps_the_checkpoint_before(tmp_path, tiny, monkeypatch):
    assert with_a_full_disk(tmp_path, tiny(), monkeypatch) == (5, only(2), [])


def test_a_write_that_fails_behind_another_error_is_told_beside_it(fit, monkeypatch):
    holds = HoldsWrite(monkeypatch, step=2, failure=OSError(errno.ENOSPC, "No space left on device"))
    with pytest.raises(CrashError), pytest.warns(UserWarning, match="not saved: Cannot write .*No space left"):
        fit(callbacks=[holds, CrashAt(3)], max_steps=9, **LEARNING)


@pytest.mark.parametrize(("storage", "fails"), [("memory", False), ("disk", False), ("memory", True)])
def test_it_is_not_whole_before_the_snapshots_that_it_names(fit, tmp_path, monkeypatch, storage, fails):
    released, tensors_written, found = threading.Event(), threading.Event(), []
    save, write, commit = torch.save, FileSystemWriter.write_data, checkpoints.Draft.commit

    def held_save(tensors, file, *args, **kwargs):
        if "snapshots" in str(file).removeprefix(str(tmp_path)):
            assert released.wait(300)
            if fails:
                raise OSError(errno.ENOSPC, "No space left on device")
        save(tensors, file, *args, **kwargs)

    def look_and_commit(draft):
        found.append(len(list(tmp_path.glob("snapshots/*/step_000000/*.pt"))))
        commit(draft)

    def release(_):
        assert tensors_written.wait(300) and on_disk(tmp_path) == ([], "none")
        released.set()

    monkeypatch.setattr(torch, "save", held_save)
    monkeypatch.setattr(FileSystemWriter, "write_data", lambda *args: (write(*args), tensors_written.set())[0])
    monkeypatch.setattr(checkpoints.Draft, "commit", look_and_commit)
    callbacks = [Rollback("step > 99", every_steps=99, storage=storage), AtThree(release)]
    if fails:
        with pytest.raises(UsageError, match=r"Rollback cannot write .*No space left"):
            fit(folder=tmp_path, callbacks=callbacks, max_steps=4, **LEARNING)
        assert not list(tmp_path.glob("checkpoints/*"))
    else:
        fit(folder=tmp_path, callbacks=callbacks, max_steps=4, **LEARNING)
        assert found[0] == 1


def test_the_next_snapshot_does_not_take_the_memory_of_one_that_is_being_written(fit, tmp_path, monkeypatch):
    released, save, changed = threading.Event(), torch.save, []

    def held_save(tensors, file, *args, **kwargs):
        if "snapshots" in str(file).removeprefix(str(tmp_path)) and not released.is_set():
            before = {name: tensor.clone() for name, tensor in tensors.items()}
            assert released.wait(300)
            changed.append(any(not torch.equal(tensors[name], before[name]) for name in before))
        save(tensors, file, *args, **kwargs)

    class Releases(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 5:
                released.set()

    monkeypatch.setattr(torch, "save", held_save)
    callbacks = [Rollback("step > 99", calm=1, every_steps=1, storage="memory"), Releases()]
    fit(folder=tmp_path, callbacks=callbacks, max_steps=5, **LEARNING | {"checkpoint_every": 3})
    assert changed and not any(changed)


def on_each_rank(folder, policy):
    results = {}
    with pytest.MonkeyPatch.context() as patch:
        results["held"] = held_for_an_iteration(folder / "held", policy, patch, devices=2).seen
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(background, "free_memory", lambda: 2**40 * ranks.rank())
        results["no room"] = held_for_an_iteration(folder / "no room", policy, patch, devices=2).seen
    with pytest.MonkeyPatch.context() as patch:
        results["full"] = with_a_full_disk(folder / "full", policy, patch, devices=2)
    report(folder, results)


def test_two_ranks_finish_wait_and_fail_together(tmp_path, tiny):
    first, second = on_ranks(on_each_rank, tmp_path, tiny())

    assert (first["held"][5], first["held"]["written"], second["held"]["written"]) == (only(2), only(4), only(4))
    assert first["no room"][5] == only(4)
    assert first["full"] == (5, only(2), []) and second["full"][:2] == (5, only(2))
