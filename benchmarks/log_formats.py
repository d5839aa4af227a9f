"""How long `lit-rlhf report` takes on each format of log: python -m benchmarks.log_formats [STEPS...]

The runs are made up, with the names of a real one. Times include the command's start and writing the page.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.logs.writers import FORMATS, made_up


def measure(log: Path) -> str:
    start, cpu_start = time.perf_counter(), sum(os.times()[2:4])
    command = [sys.executable, "-m", "lit_rlhf", "report", str(log), "--output", str(log.with_name("page.html"))]
    subprocess.run(command, capture_output=True, check=True)
    seconds, cpu_seconds = time.perf_counter() - start, sum(os.times()[2:4]) - cpu_start
    return f"{log.stat().st_size / 1e6:7.1f} MB{seconds:7.1f} s{cpu_seconds:7.1f} s of CPU time"


if __name__ == "__main__":
    for steps in map(int, sys.argv[1:] or [300, 100_000]):
        rows = made_up(steps)
        for name, write in FORMATS.items():
            with tempfile.TemporaryDirectory() as folder:
                write(log := Path(folder, "log"), rows)
                print(f"{steps:9,} steps  {name:20}{measure(log)}", flush=True)
