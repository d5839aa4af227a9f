"""A disk that fills, memory that grows and ranks that hang, each for real."""

import mmap
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from lightning.pytorch import Callback

from lit_rlhf import UsageError
from lit_rlhf.cli.terminal import plain_warnings
from lit_rlhf.rewards import Reward
from lit_rlhf.room import free_disk
from lit_rlhf.run import resource_monitor
from tests.parallel.launch import on_ranks, report
from tests.rewards.test_code import require_bubblewrap
from tests.tiny import PROMPTS, ROOT, Run, read_metrics, variety

pytestmark = pytest.mark.slow

MIB = 2**20
DISK, HOARD, LEAK = 8 * MIB, MIB // 4, 32 * MIB


class FillsDisk(Callback):
    """As another job would: a little in each iteration, and at `gulp` all that is left."""

    def __init__(self, file, gulp=None):
        self.file, self.gulp = file, gulp

    def on_train_batch_start(self, trainer, *_):
        with suppress(OSError), self.file.open("ab") as file:
            file.write(bytes(DISK if trainer.global_step + 1 == self.gulp else HOARD))


def on_a_small_disk(disk, policy):
    """The disk exists only for this process, so the checks that read it are here too."""
    hoard, options = disk / "hoard", {"checkpoint_every": 4, "keep_checkpoints": 1, "ckpt_path": "last"}
    for name, gulp, place in (("slowly", None, r"/checkpoints/\S+"), ("at_once", 6, "")):
        folder = disk / name
        with plain_warnings(), pytest.raises(UsageError, match=rf"Cannot write {folder}{place}: .*No space left"):
            Run(folder, policy, callbacks=[FillsDisk(hoard, gulp)], max_steps=100, **options)
        assert (free_disk(disk) == 0) == bool(gulp) and not list(folder.rglob("*.partial"))
        (last,) = (folder / "checkpoints").iterdir()
        saved, rows = int(last.name.removeprefix("step_")), read_metrics(folder, without_times=True)

        hoard.unlink()
        Run(folder, policy, max_steps=saved + 1, **options)
        assert read_metrics(folder, without_times=True) == rows[: saved + 1]  # the last of which is made again
        print(name, saved)
        shutil.rmtree(folder)


def test_a_filling_disk_is_named_in_time_and_a_full_one_leaves_the_last_checkpoint_whole(tmp_path, tiny):
    require_bubblewrap()
    mount = ["bwrap", "--die-with-parent", "--dev-bind", "/", "/", "--size", str(DISK), "--tmpfs", tmp_path / "disk"]
    command = [*mount, sys.executable, "-m", "tests.run.test_resource_monitor", tmp_path / "disk", tiny()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr[-4000:]

    lasts = int(re.search(r"slowly is filling, and has room for about (\d+) iterations", done.stderr)[1])
    saved = {name: int(step) for name, step in map(str.split, done.stdout.splitlines())}
    assert abs(resource_monitor.READINGS + lasts - saved["slowly"]) <= 4 and saved["at_once"] == 4
    assert re.search(r"slowly has \S+ GiB free, and a checkpoint takes", done.stderr)


class Leaks(Callback):
    """On rank 1. The pages are new ones, where malloc might hand out some that the process holds already."""

    def __init__(self):
        self.kept = []

    def on_train_batch_start(self, trainer, *_):
        trainer.should_stop = trainer.global_step == resource_monitor.READINGS
        if trainer.global_rank == 1:
            self.kept.append(mmap.mmap(-1, LEAK, flags=mmap.MAP_PRIVATE))
            self.kept[-1].write(bytes(LEAK))


def leak_on_one_rank(folder, policy):
    for name, planned in (("short", resource_monitor.READINGS + 1), ("long", 10**6)):
        with plain_warnings():
            Run(folder / name, policy, {"algorithm": "grpo"}, callbacks=[Leaks()], max_steps=planned, devices=2)
        print("END OF", name, file=sys.stderr, flush=True)
    report(folder, resource_monitor.free_memory())


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's figure of the free memory")
def test_growing_memory_is_named_by_its_rank_if_it_will_not_last_the_run(tmp_path, tiny):
    free = on_ranks(leak_on_one_rank, tmp_path, tiny())[1]
    short, long = (tmp_path / "log.1").read_text().split("END OF short")

    (lasts,) = re.findall(r"memory of rank 1 keeps growing, to \S+ GiB, and lasts about (\d+) iterations", long)
    assert "keeps growing" not in short and free <= psutil.virtual_memory().total
    assert int(lasts) == pytest.approx(free / 2 / LEAK, rel=0.5)  # other programs share the machine


class Hangs(Reward):
    """On rank 1, once in the validation before training and once in iteration 2, until both ranks have said so."""

    def __init__(self, folder):
        super().__init__("variety")
        self.folder, self.steps = folder, {0, 1}

    def __call__(self, samples):
        if os.environ["RANK"] == "1" and (step := self.progress.global_step) in self.steps:
            self.steps.remove(step)
            deadline = time.monotonic() + 120
            while not all(said(self.folder, rank, step) for rank in (0, 1)) and time.monotonic() < deadline:
                time.sleep(0.05)
        return [variety(sample.response) for sample in samples]


def said(folder, rank, step):
    place = ("It waits for another rank", r"It is in a reward, in \w+ \(\S+test_resource_monitor.py, line \d+\)")[rank]
    message = rf"Rank {rank} has got no further for \d+ s after iteration {step}\. {place}"
    return re.search(message, (folder / f"log.{rank}").read_text())


def hang_on_one_rank(folder, policy):
    resource_monitor.LEAST_SILENCE, resource_monitor.SILENCE_FACTOR = 0.5, 1
    run = Run(folder / "run", policy, data={"rewards": [Hangs(folder)], "val_files": PROMPTS}, max_steps=3, devices=2)
    report(folder, run.trainer.global_step)


def test_each_rank_says_where_it_hangs_and_the_run_goes_on(tmp_path, tiny):
    assert on_ranks(hang_on_one_rank, tmp_path, tiny()) == [3, 3]
    assert all(said(tmp_path, rank, step) for rank in (0, 1) for step in (0, 1))
    assert [row["step"] for row in read_metrics(tmp_path / "run")] == ["0", "1", "2", "3"]


if __name__ == "__main__":
    on_a_small_disk(Path(sys.argv[1]), sys.argv[2])
