"""Real processes that are killed, signalled, or lose a rank."""

import os
import signal
import threading
import time
from pathlib import Path

import pytest
from lightning.pytorch import Callback
from torch.distributed.checkpoint import FileSystemWriter

from benchmarks.kills import outcome, start, trial, write_config
from lit_rlhf.parallel import failures
from tests.parallel.launch import finish

pytestmark = pytest.mark.slow

HERE = "tests.run.test_endings"


class Signals(Callback):
    """The last rank alone gets the signal, in the middle of an update."""

    def __init__(self, number: int, times: int = 1):
        self.pending = [number] * times

    def on_before_optimizer_step(self, trainer, module, optimizer):
        while trainer.global_step == 2 and trainer.global_rank == trainer.world_size - 1 and self.pending:
            signal.raise_signal(self.pending.pop())


class Fails(Callback):
    """Rank 1 raises, while rank 0 waits in a collective or, as under NCCL, never hears of it there."""

    def __init__(self, peer_is_deaf: bool = False):
        self.peer_is_deaf = peer_is_deaf
        failures.GRACE_SECONDS = 3 if peer_is_deaf else failures.GRACE_SECONDS

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_rank == 1:
            raise MemoryError("out of memory")
        time.sleep(300 * self.peer_is_deaf)


class CutsWrite(Callback):
    """The last rank stalls half way through its file of checkpoint 4. An iteration later, it is killed or raises."""

    def __init__(self, is_killed: bool):
        self.is_killed = is_killed

    def on_train_start(self, trainer, module):
        self.is_last = trainer.global_rank == trainer.world_size - 1
        self.stalled, self.released = threading.Event(), threading.Event()
        write = FileSystemWriter.write_data

        def stalling_write(writer, plan, planner):
            resolve, halfway = planner.resolve_data, plan.items[len(plan.items) // 2]

            def stall(item):
                if item is halfway and self.is_last and "step_000004" in str(writer.path):
                    self.stalled.set()
                    assert self.released.wait(300)
                return resolve(item)

            planner.resolve_data = stall
            return write(writer, plan, planner)

        FileSystemWriter.write_data = stalling_write

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 5 and self.is_last:
            assert self.stalled.wait(300)
            if self.is_killed:
                signal.raise_signal(signal.SIGKILL)
            raise KeyboardInterrupt if trainer.world_size == 1 else MemoryError("out of memory")

    def on_exception(self, *_):
        self.released.set()


def callback(name, **arguments):
    return f"--trainer.callbacks+={ {'class_path': f'{HERE}.{name}', 'init_args': arguments} }"


def log(run, rank=0):
    return Path(f"{run}.log.{rank}").read_text()


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("config"), iterations=4)


@pytest.mark.parametrize(("ranks", "kills"), [(1, 3), (2, 2)])
def test_a_killed_run_ends_as_an_unbroken_one(tmp_path, ranks, kills):
    assert trial(tmp_path, ranks, kills, iterations=4)["kills"] == kills


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_write_that_is_killed_leaves_the_one_before_and_any_other_end_finishes_it(tmp_path, ranks):
    config = write_config(tmp_path, iterations=6)
    killed, failed, unbroken = (tmp_path / name for name in ("killed", "failed", "unbroken"))

    codes = finish(start(config, killed, ranks, callback("CutsWrite", is_killed=True)), seconds=300)
    assert codes[-1] == -signal.SIGKILL and None not in codes and 0 not in codes
    assert [path.name for path in killed.glob("checkpoints/step_*")] == ["step_000002"]
    assert (killed / f"checkpoints/.step_000004.partial/__{ranks - 1}_0.distcp").stat().st_size > 0

    codes = finish(start(config, failed, ranks, callback("CutsWrite", is_killed=False)), seconds=300)
    assert None not in codes and 0 not in codes
    assert [path.name for path in failed.glob("checkpoints/*step_*")] == ["step_000004"]

    for run in (killed, failed, unbroken):
        assert finish(start(config, run, ranks)) == [0] * ranks, log(run)
    assert outcome(killed) == outcome(failed) == outcome(unbroken)


@pytest.mark.parametrize(("number", "is_resumed"), [(signal.SIGTERM, True), (signal.SIGINT, False)])
def test_a_signal_saves_the_iteration_and_the_resume_is_exact(config, tmp_path, number, is_resumed):
    run, unbroken = tmp_path / "run", tmp_path / "unbroken"
    assert finish(start(config, run, 1, callback("Signals", number=int(number)))) == [128 + number]
    assert f"Stopped by {number.name}. Iteration 3 is saved" in log(run) and "Traceback" not in log(run)
    assert (run / "checkpoints/step_000003/trainer.pt").exists()

    if is_resumed:
        assert finish(start(config, run, 1) + start(config, unbroken, 1)) == [0, 0]
        assert outcome(run) == outcome(unbroken)


def test_a_second_ctrl_c_leaves_at_once(config, tmp_path):
    assert finish(start(config, tmp_path / "run", 1, callback("Signals", number=2, times=2))) == [1]
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["step_000002"]


def test_under_slurm_one_nodes_warning_saves_all_and_requeues_the_job(config, tmp_path):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/asked\n')
    scontrol.chmod(0o755)

    def slurm(rank):
        task = {"PROCID": rank, "NODEID": rank, "LOCALID": 0, "NTASKS": 2, "NTASKS_PER_NODE": 1, "NNODES": 2}
        task["STEP_ID"] = 0
        variables = {f"SLURM_{name}": str(value) for name, value in task.items()}
        return variables | {"SLURM_JOB_ID": "77", "SLURM_JOB_NAME": "rlhf", "PATH": f"{tmp_path}:{os.environ['PATH']}"}

    flags = ("--trainer.num_nodes=2", "--trainer.devices=1", callback("Signals", number=int(signal.SIGUSR1)))
    codes = finish(start(config, tmp_path / "run", 2, *flags, environment=slurm))

    assert codes == [128 + signal.SIGUSR1] * 2, log(tmp_path / "run")
    assert (tmp_path / "asked").read_text() == "requeue 77\n"
    assert len(list(tmp_path.glob("run/checkpoints/step_000003/*.distcp"))) == 2


@pytest.mark.parametrize("peer_is_deaf", [False, True])
def test_an_exception_on_one_rank_ends_all_with_its_cause(config, tmp_path, peer_is_deaf):
    run = tmp_path / "run"
    codes = finish(start(config, run, 2, callback("Fails", peer_is_deaf=peer_is_deaf)), seconds=200)

    assert None not in codes and 0 not in codes
    assert "Rank 1 failed: MemoryError: out of memory" in log(run) and "Traceback" not in log(run)
    assert "Traceback" in log(run, rank=1)
    assert "Rank 1 failed: MemoryError: out of memory" in (run / "status.json").read_text()
    assert (run / "report.html").exists()
