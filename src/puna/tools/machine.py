"""Names the machine in reports."""

import platform
import re
from contextlib import suppress
from pathlib import Path

from puna.kernels.native import host


def processor_name() -> str:
    """What the maker calls it, then what LLVM does, since virtual machines often give only the brand."""
    brand = platform.machine()
    with suppress(OSError):
        if stated := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            brand = stated[1]
    return f"{brand} ({host().name})"
