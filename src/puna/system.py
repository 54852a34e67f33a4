"""What the operating system allows this process, and memory that costs nothing until it is touched."""

import ctypes
import math
import mmap
import os
import sys
import weakref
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


def arm_features() -> dict[str, bool]:
    """Whether an Arm processor has each extension that kernels use, by LLVM's names. LLVM itself does not ask."""
    if sys.platform == "win32":
        present = ctypes.windll.kernel32.IsProcessorFeaturePresent
        dotprod = present(43)  # PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE
        i8mm = present(66)  # PF_ARM_V82_I8MM_INSTRUCTIONS_AVAILABLE
    elif sys.platform == "darwin":
        dotprod, i8mm = (_sysctl(f"hw.optional.arm.FEAT_{name}") for name in ("DotProd", "I8MM"))
    else:
        auxiliary = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
        dotprod = auxiliary(16) >> 20 & 1  # ASIMDDP in AT_HWCAP
        i8mm = auxiliary(26) >> 13 & 1  # I8MM in AT_HWCAP2
    return {"fp-armv8": True, "neon": True, "dotprod": bool(dotprod), "i8mm": bool(i8mm)}


def _sysctl(name: str) -> int:
    """One of macOS's numbers, or zero if this version lacks it."""
    number = ctypes.c_int32()
    size = ctypes.c_size_t(4)
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(number), ctypes.byref(size), None, ctypes.c_size_t(0))
    return number.value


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

    def __init__(self, size: int, huge_pages: bool = True) -> None:
        options = {"flags": mmap.MAP_PRIVATE | _MAP_NORESERVE} if hasattr(mmap, "MAP_PRIVATE") else {}
        try:
            self._map = mmap.mmap(-1, size + HUGE_PAGE, **options)
        except (OSError, OverflowError) as error:
            raise ResourceError(f"cannot reserve {size >> 20} MiB of memory: {error}") from error
        if hasattr(mmap, "MADV_HUGEPAGE"):
            with suppress(OSError):  # the OS kernel may lack huge pages
                self._map.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
        whole = np.frombuffer(self._map, np.uint8)
        self._start = -whole.ctypes.data % HUGE_PAGE
        self.bytes: NDArray[np.uint8] = whole[self._start : self._start + size]


def _whole_pages(start: int, stop: int) -> range:
    return range(-(-start // mmap.PAGESIZE) * mmap.PAGESIZE, stop // mmap.PAGESIZE * mmap.PAGESIZE)


if sys.platform != "win32":

    class Sparse(Reserved):
        """Address space that may exceed physical memory. A range must be claimed before it is read or written."""

        def claim(self, start: int, stop: int) -> None:
            """Nothing to do: these systems commit a page when it is first touched."""

        def give_back(self, start: int, stop: int) -> None:
            """Let the system reuse the whole pages in a range, whose contents become undefined."""
            if pages := _whole_pages(start, stop):
                advice = mmap.MADV_FREE if sys.platform == "darwin" else mmap.MADV_DONTNEED  # only a hint on macOS
                self._map.madvise(advice, self._start + pages.start, len(pages))

else:
    _COMMIT = 0x1000
    _RESERVE = 0x2000
    _DECOMMIT = 0x4000
    _RELEASE = 0x8000
    _READ_WRITE = 4
    _RANGE_AND_ACTION = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint32
    _allocate = ctypes.WINFUNCTYPE(ctypes.c_void_p, *_RANGE_AND_ACTION, ctypes.c_uint32)(
        ("VirtualAlloc", ctypes.windll.kernel32)
    )
    _free = ctypes.WINFUNCTYPE(ctypes.c_int, *_RANGE_AND_ACTION)(("VirtualFree", ctypes.windll.kernel32))

    class Sparse:
        """Windows commits a whole mapping at once, so this reserves address space and commits ranges on demand."""

        def __init__(self, size: int, huge_pages: bool = True) -> None:
            self._address = _allocate(None, max(1, size), _RESERVE, _READ_WRITE)
            if not self._address:
                raise ResourceError(f"cannot reserve addresses for {size >> 20} MiB of memory")
            owner = (ctypes.c_uint8 * size).from_address(self._address)
            weakref.finalize(owner, _free, self._address, 0, _RELEASE).atexit = False  # a step may still be running
            self.bytes: NDArray[np.uint8] = np.frombuffer(memoryview(owner), np.uint8)

        def claim(self, start: int, stop: int) -> None:
            if stop > start and not _allocate(self._address + start, stop - start, _COMMIT, _READ_WRITE):
                raise ResourceError("the system has run out of memory; close other programs or shorten the context")

        def give_back(self, start: int, stop: int) -> None:
            if pages := _whole_pages(start, stop):
                _free(self._address + pages.start, len(pages), _DECOMMIT)
