"""Real processes that are killed, signalled, or lose a rank."""

import os
import signal
import time
from pathlib import Path

import pytest
from lightning.pytorch import Callback

from benchmarks.kills import outcome, start, trial, write_config
from lit_rlhf.parallel import failures
from tests.parallel.launch import finish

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
