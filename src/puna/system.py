"""What the operating system allows this process, and memory that costs nothing until it is touched."""

import math
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from puna.errors import ResourceError

HUGE_PAGE = 2 << 20
_MAP_NORESERVE = 0x4000 if hasattr(mmap, "MADV_HUGEPAGE") else 0  # Linux; Python names it only from 3.13


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's control groups and their ancestors, in version 2 and in one controller of version 1."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, own = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root = Path("/sys/fs/cgroup", controllers)
                yield from (root / part.relative_to("/") for part in (Path(own), *Path(own).parents))


def _numbers(*paths: Path) -> list[int]:
    """The integers in some small files, or none if one is missing or says "max"."""
    try:
        return [int(word) for path in paths for word in path.read_text().split()]
    except (OSError, ValueError):
        return []


def usable_cores() -> int:
    """The physical cores within this process's affinity and processor quota."""
    if not hasattr(os, "sched_getaffinity"):
        import psutil

        return psutil.cpu_count(logical=False) or 1
    cores = set()
    for cpu in os.sched_getaffinity(0):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.add(siblings.read_text() if siblings.exists() else str(cpu))
    count = len(cores)
    for folder in _cgroup_folders("cpu"):
        quota = _numbers(folder / "cpu.max") or _numbers(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
        if quota and quota[0] > 0:
            count = min(count, max(1, math.floor(quota[0] / quota[1])))
    return count


def available_memory() -> int:
    """Bytes that this process could still take, counting cached files as free."""
    import psutil

    available = psutil.virtual_memory().available
    for folder in _cgroup_folders("memory"):
        for limit, used in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
            if cap := _numbers(folder / limit):
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                available = min(available, cap[0] - int(statistics.get(used, 0)))
    return max(0, available)


class Reserved:
    """Zeroed memory at a fixed address, on huge pages where the system has them."""

    def __init__(self, size: int, huge: bool = True) -> None:
        options = {"flags": mmap.MAP_PRIVATE | _MAP_NORESERVE} if hasattr(mmap, "MAP_PRIVATE") else {}
        try:
            self._map = mmap.mmap(-1, size + HUGE_PAGE, **options)
        except (OSError, OverflowError) as error:
            raise ResourceError(f"cannot reserve {size >> 20} MiB of memory: {error}") from error
        if huge and hasattr(mmap, "MADV_HUGEPAGE"):
            with suppress(OSError):  # a kernel built without them
                self._map.madvise(mmap.MADV_HUGEPAGE)
        whole = np.frombuffer(self._map, np.uint8)
        self._start = -whole.ctypes.data % HUGE_PAGE
        self.bytes: NDArray[np.uint8] = whole[self._start : self._start + size]

    def give_back(self, start: int, stop: int) -> None:
        """Let the system reuse the whole pages in a range, whose contents become undefined."""
        first, last = -(-start // mmap.PAGESIZE) * mmap.PAGESIZE, stop // mmap.PAGESIZE * mmap.PAGESIZE
        if last > first and hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED, self._start + first, last - first)
