"""A sandboxed process: it reads its job from standard input, limits itself, and plays its role."""

import builtins
import io
import json
import os
import site
import sys
from contextlib import suppress
from types import ModuleType
from typing import Any

from .limits import restrict

READY = b"ready\n"  # before any stranger's code, so that a sandbox that did not start is no wrong answer
STDIN_FILE = ".stdin"


def main() -> None:
    job = json.load(sys.stdin)
    sys.path[:] = [*sys.path[1:], *job["libraries"]]
    site.setquit()  # programs call exit()
    sys.set_int_max_str_digits(0)
    sys.setrecursionlimit(20_000)
    _replace_stdin(job.pop("stdin", ""))
    restrict(**job["limits"])
    os.write(1, READY)
    if job["role"] == "program":
        _run(job, "__main__")
        return

    from .remote import Peer

    if job["role"] == "solution":
        Peer(job["line"], _run(job, "solution")).serve()
    else:
        from .unit_tests import run_tests

        run_tests(Peer(job["line"]), job["source"], job["entry_point"])


def _replace_stdin(text: str) -> None:
    """With a real file, as programs read it in many ways."""
    with open(STDIN_FILE, "w+b") as file:  # noqa: PTH123  (pathlib is slow to import)
        file.write(text.encode(errors="replace"))
        file.seek(0)
        os.dup2(file.fileno(), 0)
    sys.stdin = io.TextIOWrapper(open(0, "rb", closefd=False), encoding="utf-8")  # noqa: SIM115


def _run(job: dict[str, Any], name: str) -> dict[str, Any]:
    module = sys.modules[name] = ModuleType(name)
    exec(job.get("granted", ""), vars(builtins))
    for statement in job.get("preambles", ()):
        with suppress(Exception):  # the solution may do without a library that the prompt names
            exec(compile(f"from __future__ import annotations\n{statement}", "prompt.py", "exec"), vars(module))
    exec(compile(job["source"], "solution.py", "exec"), vars(module))
    return vars(module)
