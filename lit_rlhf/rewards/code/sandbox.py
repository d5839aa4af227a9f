"""Starts Python processes that can do no harm, and watches them to their end.

Each test gets one process with up to 64 threads, an empty folder of 64 MiB, no network and none of your environment
variables. Python, its packages and the system's libraries are read-only. The limits hold for root too.

The expected output never enters the sandbox. Unit tests run in a second sandbox and call the solution across a socket,
so it can neither read them nor forge their verdict. Numbers, text, collections, dates and NumPy arrays cross by value,
and other objects by reference. Such an object equals no plain value, and the solution cannot redefine a built-in name
for the tests. So tests that patch the solution's internals, or need pytest's fixtures, do not work.

The sandbox needs Linux on x86-64 or ARM64 (never run), and bubblewrap 0.7 or later with user namespaces. Where it
cannot start, as in many containers, the run is refused. It shares the host's kernel, so it stops a model's accidents
and tricks, but not a kernel exploit.
"""

import json
import os
import selectors
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from lit_rlhf.rewards.code.guest.main import READY, STDIN_FILE

_GUEST = Path(__file__).with_name("guest")
_SYSTEM = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache")
_HOME = "/sandbox"
_FOLDER_BYTES = 2**26
_MAX_THREADS = 64
_LOOK_SECONDS = 0.05
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1", "PYTHONHASHSEED": "0"}


@dataclass(eq=False)
class Guest:
    """One process, and what it has written."""

    process: subprocess.Popen[bytes]
    written: dict[Any, bytearray] = field(default_factory=dict)  # by pipe
    broken_limit: str = ""  # time, output or threads, if one of these ended it

    @property
    def has_started(self) -> bool:
        return self.written[self.process.stdout].startswith(READY)

    @property
    def output(self) -> bytes:
        return bytes(self.written[self.process.stdout]).removeprefix(READY)

    @property
    def last_error(self) -> str:
        lines = self.written[self.process.stderr].decode(errors="replace").strip().splitlines()
        return lines[-1][:300] if lines else ""


@dataclass(frozen=True)
class Sandbox:
    seconds: float
    memory_bytes: int
    output_bytes: int
    is_isolated: bool

    def run(self, jobs: Sequence[dict[str, Any]]) -> list[Guest]:
        """Give each job a process, until the first has ended. One with a `line` takes that descriptor over."""
        with ExitStack() as stack:
            for job in jobs:
                if "line" in job:
                    stack.callback(job["line"].close)
            guests = [stack.enter_context(self._started(job)) for job in jobs]
            self._watch(guests)
        return guests

    @contextmanager
    def _started(self, job: dict[str, Any]) -> Iterator[Guest]:
        limits = {"seconds": self.seconds, "memory_bytes": self.memory_bytes, "file_bytes": _FOLDER_BYTES}
        line = [job["line"].fileno()] if "line" in job else []
        with ExitStack() as stack:
            home = _HOME if self.is_isolated else stack.enter_context(tempfile.TemporaryDirectory())
            order = stack.enter_context(tempfile.TemporaryFile("w+"))
            json.dump(job | {"limits": limits, "libraries": _libraries(), "line": next(iter(line), None)}, order)
            order.seek(0)
            process = subprocess.Popen(
                [*_bubblewrap(), *_python(Path("/"))] if self.is_isolated else _python(_GUEST.parent),
                stdin=order,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=line,
                cwd="/" if self.is_isolated else home,
                env=_ENVIRONMENT | {"HOME": home, "TMPDIR": home, "LD_LIBRARY_PATH": f"{sys.base_prefix}/lib"},
                start_new_session=True,  # out of the terminal's reach, and Ctrl-C's
            )
            stack.enter_context(process)
            stack.callback(_kill, process)
            if line:
                job["line"].close()  # or its other end would not see this process go
            yield Guest(process, {process.stdout: bytearray(), process.stderr: bytearray()})

    def _watch(self, guests: list[Guest]) -> None:
        first, start = guests[0], time.monotonic()
        next_count = start + _LOOK_SECONDS
        with selectors.DefaultSelector() as pipes:
            for guest in guests:
                for pipe in guest.written:
                    pipes.register(pipe, selectors.EVENT_READ, guest)
            while not first.broken_limit:
                has_ended = first.process.poll() is not None
                is_talking = any(key.data is first for key in pipes.get_map().values())
                events = pipes.select(0 if has_ended else _LOOK_SECONDS if is_talking else 0.001)
                if has_ended and not any(key.data is first for key, _ in events):
                    return
                for key, _ in events:
                    piece = os.read(key.fd, 2**16)
                    key.data.written[key.fileobj] += piece
                    if not piece:
                        pipes.unregister(key.fileobj)
                    elif sum(map(len, key.data.written.values())) > self.output_bytes + len(READY):
                        first.broken_limit = "output"
                if not has_ended and time.monotonic() > start + self.seconds:
                    first.broken_limit = "time"
                elif time.monotonic() > next_count:
                    next_count = time.monotonic() + _LOOK_SECONDS
                    if max(_threads(guest.process.pid) for guest in guests) > _MAX_THREADS:
                        first.broken_limit = "threads"


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _threads(pid: int) -> int:
    """The most in this process or one below it."""
    try:
        children = Path(f"/proc/{pid}/task/{pid}/children")
        below = map(int, children.read_text().split()) if children.exists() else _children(pid)
        return max(psutil.Process(pid).num_threads(), *map(_threads, below), 0)
    except (psutil.Error, OSError):
        return 0


def _children(pid: int) -> list[int]:
    return [child.pid for child in psutil.Process(pid).children()]


def _libraries() -> list[str]:
    return list(dict.fromkeys(sysconfig.get_path(kind) for kind in ("purelib", "platlib")))


def _interpreter() -> str:
    return str(Path(getattr(sys, "_base_executable", sys.executable)).resolve())


def _python(guest_parent: Path) -> list[str]:
    start = "import sys; sys.path.insert(0, sys.argv.pop()); from guest.main import main; main()"
    return [_interpreter(), "-sSPB", "-X", "utf8", "-c", start, str(guest_parent)]


def _bubblewrap() -> list[str]:
    """No network, no other process, and of all files only Python, its packages and the system's libraries."""
    python = (_interpreter(), Path(_interpreter()).parents[1] / "lib", sysconfig.get_path("stdlib"), *_libraries())
    return [
        shutil.which("bwrap") or "bwrap",
        *("--unshare-all", "--die-with-parent", "--cap-drop", "ALL", "--hostname", "sandbox"),
        *(part for path in map(str, (*_SYSTEM, *python)) for part in ("--ro-bind-try", path, path)),
        *("--ro-bind", str(_GUEST), "/guest"),
        *(part for name in ("null", "zero", "urandom") for part in ("--dev-bind", f"/dev/{name}", f"/dev/{name}")),
        *("--symlink", f"{_HOME}/{STDIN_FILE}", "/dev/stdin"),
        *("--size", str(_FOLDER_BYTES), "--tmpfs", _HOME, "--chdir", _HOME, "--remount-ro", "/"),
    ]
