"""The process that forks the workers, and kills them.

A fork takes any function along, closures too, and imports nothing. The trainer forks just once, best while it is
small and before it has touched a GPU. All workers come from that copy, which has one thread and runs no user's code,
so it is always able to end them when the trainer has gone, however it went.
"""

import os
import signal
import socket
import sys
import traceback
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import NoReturn

import psutil

# The trainer answers these by finishing its iteration, for which it needs the workers.
_TRAINER_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}
_LOOK_FOR_TRAINER_SECONDS = 0.2


class Supervisor:
    """The trainer's end. `work` is what a worker runs, and `prepare` runs once before the first starts."""

    def __init__(self, work: Callable[[Connection], None], prepare: Callable[[], None] | None) -> None:
        self._control, far_end = Pipe()
        self.owner = os.getpid()

        def in_child() -> None:
            self._control.close()
            _supervise(far_end, self.owner, work, prepare)

        pid = _fork(in_child)
        far_end.close()
        self.close = weakref.finalize(self, _shut_down, self._control, pid, self.owner)

    def spawn(self) -> tuple[int, Connection]:
        """A new worker's process id, and the connection to it."""
        self._control.send("spawn")
        return self._control.recv(), Connection(recv_handle(self._control))

    def kill(self, pid: int) -> int:
        """End a worker and all that it started. Gives its exit code, as `subprocess` would."""
        self._control.send(pid)
        return self._control.recv()


def _shut_down(control: Connection, pid: int, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            control.send("close")  # said outright, as a later fork of the trainer holds this end open
            os.waitpid(pid, 0)
        control.close()


def _fork(target: Callable[[], None]) -> int:
    sys.stdout.flush()
    sys.stderr.flush()
    _hold_signals()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of threads; a call that hangs has its time limit
            pid = os.fork()
        if pid == 0:
            _run_and_exit(target)
    finally:
        _release_signals()
    return pid


def _run_and_exit(target: Callable[[], None]) -> NoReturn:
    try:
        os.setsid()
        signal.set_wakeup_fd(-1)
        for number in _TRAINER_SIGNALS:
            signal.signal(number, lambda *_: None)  # SIG_IGN would pass to the programs that a function starts
        _release_signals()
        target()
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)  # never into the trainer's own code or exit handlers


def _supervise(
    control: Connection, trainer: int, work: Callable[[Connection], None], prepare: Callable[[], None] | None
) -> None:
    os.dup2(2, 1)  # what a function prints is no data
    sys.stdout = sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # its thread pool did not come along
    workers: set[int] = set()
    try:
        while os.getppid() == trainer:
            if not control.poll(_LOOK_FOR_TRAINER_SECONDS):
                continue
            request = control.recv()
            if request == "close":
                break
            if request == "spawn":
                if prepare:
                    prepare()
                    prepare = None
                workers.add(_spawn(control, work))
            else:
                workers.remove(request)
                control.send(_kill(request))
    finally:
        for pid in workers:
            _kill(pid)


def _spawn(control: Connection, work: Callable[[Connection], None]) -> int:
    near_end, far_end = socket.socketpair()

    def in_child() -> None:
        control.close()
        near_end.close()
        connection = Connection(far_end.detach())
        os.register_at_fork(
            before=_hold_signals, after_in_parent=_release_signals, after_in_child=lambda: _restore_signals(connection)
        )
        work(connection)

    with near_end, far_end:
        pid = _fork(in_child)
        control.send(pid)
        send_handle(control, near_end.fileno(), os.getppid())
    return pid


def _restore_signals(connection: Connection) -> None:
    """A process that the function forks must end when the function tells it to."""
    connection.close()
    for number in _TRAINER_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    _release_signals()


def _hold_signals() -> None:
    """Over a fork, until the child has its own handlers."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _TRAINER_SIGNALS)


def _release_signals() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _TRAINER_SIGNALS)


def _kill(pid: int) -> int:
    strays = []  # its children may have left its process group
    with suppress(psutil.Error):
        strays = psutil.Process(pid).children(recursive=True)
    os.kill(pid, signal.SIGKILL)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    for stray in strays:
        with suppress(psutil.Error):
            stray.kill()
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
