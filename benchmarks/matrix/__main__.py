"""Runs `lit-rlhf fit` on tiny models until each pair of features has met: python -m benchmarks.matrix FOLDER

A pair works, or is refused at the start by name. RL needs vLLM. It goes on where it was stopped.
"""

import argparse
import shutil
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.matrix.bench import Bench
from benchmarks.matrix.levels import build_policies
from benchmarks.matrix.rl import RLBench
from benchmarks.matrix.supervised import SupervisedBench
from tests.engines.server import serve

_IMAGE_FLAGS = ["--enable-scale-out", "--no-mm-device-do-normalize"]


@contextmanager
def servers(policies: dict[str, str], folder: Path) -> Iterator[dict[str, str]]:
    """The address of a vLLM server for each policy."""
    with ExitStack() as stack:
        started = {name: serve(policy, folder / f"{name}.log", flags=_IMAGE_FLAGS) for name, policy in policies.items()}
        yield {name: stack.enter_context(server).url for name, server in started.items()}


def run_all(bench: Bench, folder: Path, seed: int) -> int:
    """Prints a line for each case, and returns how many failed."""
    jobs, failures = [(bench.check_refused, *each) for each in bench.matrix.refused], 0
    jobs += [(bench.check_works, case) for case in bench.matrix.working_cases(seed)]
    for check, case, *name in jobs:
        place = folder / "-".join(case.values())
        if not (place / "passed").exists():
            shutil.rmtree(place, ignore_errors=True)
            try:
                check(case, *name, place)
            except Exception as error:
                print(f"FAILED {place.name}\n{''.join(traceback.format_exception(error, limit=-1))}", flush=True)
                failures += 1
                continue
            (place / "passed").touch()
        print("refused" if name else "works", place.name, flush=True)
    return failures


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.matrix", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=["supervised", "rl"])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    folder, failures = options.folder.resolve(), 0
    policies = build_policies(folder / "policies")
    if options.only != "rl":
        failures += run_all(SupervisedBench(policies), folder / "supervised", options.seed)
    if options.only != "supervised":
        with servers(policies, folder) as urls:
            failures += run_all(RLBench(policies, urls), folder / "rl", options.seed)
    return bool(failures)


if __name__ == "__main__":
    raise SystemExit(main())
