"""What reports say about this machine."""

import os
import platform
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from puna.backends import devices
from puna.backends.cpu.target import choose, supported
from puna.errors import PunaError
from puna.files import home
from puna.kernels.native import LLVM_VERSION, host


def processor_name() -> str:
    """What the maker calls it, then what LLVM does, since virtual machines often give only the brand."""
    brand = platform.machine()
    with suppress(OSError):
        if stated := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            brand = stated[1]
    return f"{brand} ({host().name})"


def software() -> str:
    return f"Python {platform.python_version()}, LLVM {LLVM_VERSION}, {platform.system()}"


def targets() -> str:
    return f"{choose().name} (PUNA_CPU may name {', '.join(target.name for target in supported())})"


def folders() -> dict[str, str]:
    from huggingface_hub.constants import HF_HUB_CACHE

    return {"Home": _described(home()), "Downloads": _described(Path(HF_HUB_CACHE))}


def check_kernels() -> None:
    """Raises a PunaError if the chosen target's kernels disagree with the reference."""
    from puna.backends.cpu.check import verify

    verify(choose())


def gpus() -> Iterator[dict[str, str]]:
    """For each GPU driver, what it finds and whether that works, or else why it cannot be used."""
    for driver, title in (("webgpu", "WebGPU"), ("cuda", "CUDA")):
        try:
            for device in devices.find(driver, named=True):
                yield {title: f"{device.name}, {device.free_memory() >> 20:,} MiB free"}
                devices.verify(device)
                automatic = driver == devices.AUTOMATIC and not device.imitated
                use = "is used by default" if automatic else f"is used only as the device {driver!r}"
                yield {"": f"agrees with the reference, and {use}"}
        except PunaError as error:
            yield {title: f"not usable: {error}"}


def _described(folder: Path) -> str:
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        return f"{folder} (cannot be written)"
    return f"{folder} ({shutil.disk_usage(nearest).free / (1 << 30):,.1f} GiB free)"
