"""An acceptance run for one GPU, with no network: python -m benchmarks.gpu [--device cpu] [PART ...]

Each part runs in a process of its own and under a time limit, so one that fails, crashes or hangs ends no other.
It exits with 1 unless all passed, but for those that need a package which is not installed.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import psutil

# Each part's function, the seconds that it may take on a GPU, and a package that it needs.
PARTS = {
    "models": ("models:build", 60, None),
    "paths": ("paths:compare_paths", 90, None),
    "fit": ("training:roll_back_and_resume", 90, None),
    "memory": ("training:run_out_of_memory", 60, None),
    "fsdp2": ("training:under_fsdp2", 90, None),
    "speed": ("speed:long_responses", 120, None),
    "vllm": ("training:sample_with_vllm", 150, "vllm"),
    "trl": ("speed:beside_trl", 150, "trl"),
    "compile": ("paths:compare_compiled", 120, None),
}
SECONDS_IN_ALL = 460
PATIENCE_ON_CPU = 10  # times as long


def run_part(name: str, device: str, folder: Path, seconds: float) -> str:
    from benchmarks.gpu.bench import enter

    forks = multiprocessing.get_context("forkserver")  # which imports once, and has never touched the GPU
    forks.set_forkserver_preload(["benchmarks.gpu.bench", "lit_rlhf.trainer", "lit_rlhf.module", "lit_rlhf.datamodule"])
    log = folder / f"{name}.log"
    process = forks.Process(target=enter, args=(PARTS[name][0], device, folder, log))
    process.start()
    process.join(seconds)
    if process.exitcode == 0:
        return "passed"
    outcome = "FAILED" if process.exitcode is not None else f"FAILED: not done after {seconds:.0f} s"
    with suppress(psutil.NoSuchProcess):
        for each in (*psutil.Process(process.pid).children(recursive=True), process):
            each.kill()
    process.join()
    print(log.read_text(errors="replace")[-3000:] if log.exists() else "", flush=True)
    return outcome


def main(device: str, chosen: list[str]) -> bool:
    os.environ |= {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
    print(", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "lightning")), flush=True)
    patience, began, outcomes = PATIENCE_ON_CPU if device == "cpu" else 1, time.monotonic(), {}
    with tempfile.TemporaryDirectory() as folder:
        for name in dict.fromkeys(["models", *(chosen or PARTS)]):
            _, seconds, package = PARTS[name]
            print(f"{name}:", flush=True)
            start = time.monotonic()
            if package and not find_spec(package):
                outcomes[name] = f"skipped, as {package} is not installed"
            elif (left := patience * SECONDS_IN_ALL - (start - began)) < 10:
                outcomes[name] = "FAILED: no time was left. Run it alone."
            else:
                outcomes[name] = run_part(name, device, Path(folder), min(patience * seconds, left))
            print(f"  {outcomes[name]} ({time.monotonic() - start:.0f} s)", flush=True)
    failed = [name for name, outcome in outcomes.items() if outcome.startswith("FAILED")]
    print(f"{time.monotonic() - began:.0f} s in all. Failed: {', '.join(failed) or 'none'}.")
    return not failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="a CPU rehearses at a small size")
    given = parser.parse_args()
    if unknown := set(given.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)!r}")
    sys.exit(not main(given.device, given.parts))
