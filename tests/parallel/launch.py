"""Runs a module of checks on several real ranks. Starting them is slow, so one launch serves many tests."""

import multiprocessing
import os
import subprocess
import sys
import time
from contextlib import suppress

import torch

from lit_rlhf.cli import main
from tests.tiny import ROOT, free_port

# Ranks forked from one process that has done the imports start in a second, not in ten.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.parallel.preload"])


def launch(module, folder, *arguments, ranks=2):
    """Under torchrun, which is slow to start. Returns what each rank saved with `report`."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [*torchrun, *address, "-m", module, str(folder), *arguments]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        try:
            _, errors = process.communicate(timeout=600)
        finally:
            process.terminate()  # unlike a kill, this lets torchrun end its workers
    assert process.returncode == 0, errors[-6000:]
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(ranks)]


def on_ranks(function, folder, *arguments, ranks=2):
    """Likewise, in forks."""
    codes = finish(fork(function, folder, *arguments, ranks=ranks, log=folder / "log"), seconds=800)
    assert codes == [0] * ranks, "".join((folder / f"log.{rank}").read_text()[-3000:] for rank in range(ranks))
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(ranks)]


def report(folder, results):
    torch.save(results, folder / f"rank{os.environ['RANK']}.pt")


def fork(function, *arguments, ranks=1, log=None, environment=None):
    """Starts `function` on each rank, as a cluster's launcher would, and returns the processes."""
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
    processes = []
    for rank in range(ranks):
        own = environment(rank) if environment else {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {}
        variables = dict(os.environ) | (place if ranks > 1 else {}) | own
        file = log and f"{log}.{rank}"
        processes.append(_FORKS.Process(target=_as_rank, args=(function, arguments, variables, file)))
        processes[-1].start()
    return processes


def finish(processes, seconds=600):
    """Their exit codes. None is for one that hung, and has been killed."""
    deadline = time.monotonic() + seconds
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return codes


def command(*arguments):
    sys.exit(main([str(argument) for argument in arguments]))


def share_cores_calmly():
    """With more threads than cores, gloo's spin against each other. This makes a collective four times as fast."""
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _as_rank(function, arguments, variables, log):
    share_cores_calmly()
    os.environ.clear()
    os.environ.update(variables)
    if log:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    torch.set_num_threads(1)
    function(*arguments)
