"""Free bytes on this node."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def free_memory() -> float:
    """What the node has available, or less if a container limits this process."""
    limits = [float("inf")]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, IndexError):
        limits.append(1024 * _field(Path("/proc/meminfo"), "MemAvailable:"))
    with suppress(OSError, ValueError, IndexError):  # "max" means that there is no limit
        limits.append(int((_CGROUP / "memory.max").read_text()) - _field(_CGROUP / "memory.stat", "anon"))
    return min(limits)


def free_disk(folder: Path) -> float:
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free


def _field(file: Path, name: str) -> int:
    return int(re.findall(rf"^{name}\s+(\d+)", file.read_text(), re.MULTILINE)[0])
