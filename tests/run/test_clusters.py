"""A launcher's variables and a cluster's file systems, as one process sees them."""

import errno
import fcntl
import os
import signal
import subprocess

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.plugins.environments import SLURMEnvironment

from lit_rlhf import RLHFTrainer, UsageError
from lit_rlhf.cli import main
from lit_rlhf.errors import UsageWarning
from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.launch import check_launch
from lit_rlhf.run.folder import RunFolder

TORCHRUN = {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": 4, "RANK": 0, "LOCAL_RANK": 0}


def sbatch(nodes, tasks_per_node):
    tasks = {"NNODES": nodes, "NTASKS_PER_NODE": tasks_per_node, "NTASKS": nodes * tasks_per_node}
    first = {"PROCID": 0, "LOCALID": 0, "NODEID": 0, "JOB_ID": 77, "JOB_NAME": "rlhf"}
    return {f"SLURM_{name}": value for name, value in (tasks | first).items()}


def srun(nodes, tasks_per_node):
    return sbatch(nodes, tasks_per_node) | {"SLURM_STEP_ID": 0}


@pytest.fixture
def launched(monkeypatch):
    def set_variables(variables):
        for name in [name for name in os.environ if name.startswith(("SLURM_", "MASTER_"))]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_variables


@pytest.mark.parametrize(
    ("variables", "devices", "nodes", "cause"),
    [
        (srun(1, 1), 8, 1, "8 × 1, but the launcher started 1.*--nodes=1 --ntasks-per-node=8"),
        (srun(2, 8), 8, 1, "8 × 1, but the launcher started 16"),
        (srun(2, 8), 4, 4, "ntasks-per-node=8` does not match"),
        (TORCHRUN, 2, 1, "started 4.*2 processes on each node"),
        ({}, 2, 2, "Set MASTER_ADDR, MASTER_PORT and NODE_RANK"),
    ],
)
def test_a_launch_that_does_not_fit_is_refused_before_the_ranks_meet(launched, variables, devices, nodes, cause):
    launched(variables)
    with pytest.raises(UsageError, match=cause):
        check_launch(RLHFTrainer(accelerator="cpu", devices=devices, num_nodes=nodes))


@pytest.mark.parametrize(
    ("variables", "devices", "warning"),
    [
        (sbatch(1, 4), 4, "Start the command with srun"),
        (srun(1, 4), 1, "each trains alone"),
        (TORCHRUN, 1, "each trains alone"),
        (sbatch(1, 4), 1, None),
        (srun(1, 4), 4, None),
        (TORCHRUN, 4, None),
    ],
)
def test_a_doubtful_launch_gets_a_warning(launched, recwarn, variables, devices, warning):
    launched(variables)
    check_launch(RLHFTrainer(accelerator="cpu", devices=devices))
    found = [str(each.message) for each in recwarn if each.category is UsageWarning]
    assert [warning in message for message in found] == ([True] if warning else [])


def test_slurms_ntasks_gets_one_line(launched, tiny, capsys):
    launched({name: value for name, value in srun(1, 8).items() if name != "SLURM_NTASKS_PER_NODE"})
    assert main(["fit", f"--model.policy={tiny()}"]) == 2
    assert "--ntasks-per-node=8" in capsys.readouterr().err


class Warned(Callback):
    def on_train_batch_start(self, *_):
        signal.raise_signal(signal.SIGUSR1)


@pytest.mark.parametrize(
    ("ckpt_path", "auto_requeue", "is_requeued"), [("last", True, True), (None, True, False), ("last", False, False)]
)
def test_slurm_requeues_only_a_job_that_would_resume(fit, launched, monkeypatch, ckpt_path, auto_requeue, is_requeued):
    launched(srun(1, 1))
    asked = []
    monkeypatch.setattr(subprocess, "run", lambda command, **_: asked.append(command))
    with pytest.raises(SystemExit):
        fit(ckpt_path=ckpt_path, callbacks=[Warned()], plugins=[SLURMEnvironment(auto_requeue)])
    assert (["scontrol", "requeue", "77"] in asked) == is_requeued


def test_nodes_that_see_different_checkpoints_do_not_begin(tmp_path, monkeypatch):
    def with_a_lagging_node(work):
        own = work()
        return [own, "step_000050" if own == "no checkpoint" else own]

    monkeypatch.setattr(ranks, "gather", with_a_lagging_node)
    with pytest.raises(UsageError, match="from no checkpoint and from step_000050"):
        RunFolder(tmp_path).require_shared()


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_holds_a_run(tmp_path, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.warns(UsageWarning, match="without locks"), RunFolder(tmp_path).claim(None, False):
        assert list(tmp_path.iterdir()) == [tmp_path / "last_checkpoint.txt"]  # and no lock
    assert list(tmp_path.iterdir()) == []
