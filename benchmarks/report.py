"""How long `lit-rlhf report` takes, and its page in Chromium: python -m benchmarks.report [ITERATIONS ...]

The runs are made up, with 32 responses and an event in every iteration. Times include the command's start.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from lit_rlhf.events import Event
from tests.report.made_up import history, line, write_run

RESPONSES = 32
UNDRAWN_METRICS = {f"other/{number}": line(0, 1) for number in range(20)}  # as many columns as a real run has


def responses(step: int) -> list[tuple[str, str, float]]:
    return [(f"Prompt {row}", "Some words. " * 8, (step * row) % 101 / 100) for row in range(RESPONSES)]


def writing(run: Path) -> str:
    start, cpu_start = time.perf_counter(), sum(os.times()[2:4])
    subprocess.run([sys.executable, "-m", "lit_rlhf", "report", str(run)], capture_output=True, check=True)
    seconds, cpu_seconds = time.perf_counter() - start, sum(os.times()[2:4]) - cpu_start
    return f"{seconds:.1f} s ({cpu_seconds:.1f} s of CPU time) for {(run / 'report.html').stat().st_size / 1e6:.1f} MB"


def opening(page: Path) -> str:
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        tools = tab.context.new_cdp_session(tab)
        tools.send("Performance.enable")
        start = time.perf_counter()
        tab.goto(page.as_uri(), timeout=0)
        tab.wait_for_selector("body[data-drawn]", timeout=0)
        seconds = time.perf_counter() - start
        spent = {each["name"]: each["value"] for each in tools.send("Performance.getMetrics")["metrics"]}
    return f"{seconds:.1f} s ({spent['ThreadTime']:.1f} s of the page's thread) until the last chart is drawn"


if __name__ == "__main__":
    for iterations in map(int, sys.argv[1:] or (300, 100_000)):
        events = [Event(step + 1, "GradientGuard", "skip", "the gradient spiked") for step in range(iterations)]
        with tempfile.TemporaryDirectory() as folder:
            run = write_run(Path(folder), history(UNDRAWN_METRICS, iterations), events, responses)
            print(f"{iterations:,} iterations: {writing(run)}; {opening(run / 'report.html')}", flush=True)
