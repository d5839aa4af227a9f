"""What an iteration cost. All of it is under `time/`: the metrics that two equal runs do not share."""

import re
import sys
import warnings
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from statistics import fmean

import psutil
import torch
from lightning.fabric.utilities.throughput import get_available_flops

from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.device_peak import PEAK
from lit_rlhf.parallel.dims import ParallelDims

_PHASES = ("weight_sync", "sampling", "scoring", "evaluating", "updating", "iteration")
SPEED_METRICS = tuple(f"time/{name}" for name in (*_PHASES, "tokens_per_second", "peak_memory_gib", "mfu"))


def speed_metrics(
    before: Mapping[str, float], training: Mapping[str, float], tokens: int, flops: float, dims: ParallelDims
) -> dict[str, float]:
    """`training` is the seconds of the phases in which this rank's networks did `flops`. Every rank must call it."""
    seconds = {**before, **training}
    peaks, rates = zip(*ranks.gather(lambda: (peak_memory(dims.device), flops / sum(training.values()))), strict=True)
    figures = seconds | {"iteration": sum(seconds.values()), "peak_memory_gib": max(peaks) / 2**30}
    figures["tokens_per_second"] = tokens / figures["iteration"]
    if peak := _peak_flops(dims.device, dims.dtype):
        figures["mfu"] = fmean(rates) / peak
    return {f"time/{name}": value for name, value in figures.items()}


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held on the device."""
    if device.type != "cpu":
        return PEAK.read(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if (status := Path("/proc/self/status")).exists():  # unlike getrusage, it leaves out the parent's peak
        found = re.findall(r"Vm(?:HWM|RSS):\s+(\d+)", status.read_text())
        return 1024 * max(map(int, found), default=0)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@cache
def _peak_flops(device: torch.device, dtype: torch.dtype) -> int | None:
    with warnings.catch_warnings(action="ignore"):  # of a device that Lightning has no figure for
        return get_available_flops(device, dtype)
