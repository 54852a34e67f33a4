"""Find GPUs. Nothing of the GPU back end is imported unless its extra is installed."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

from puna.errors import DeviceError

if TYPE_CHECKING:
    from puna.backends.gpu.device import Device

DRIVERS = {"cuda": "cuda.bindings", "webgpu": "wgpu"}  # the module of each extra
AUTOMATIC = "webgpu"  # CUDA has never run on a GPU, so it is used only when it is named


def installed(driver: str) -> bool:
    module = DRIVERS[driver]
    return all(name in sys.modules or find_spec(name) for name in (module.partition(".")[0], module))


def find(driver: str, named: bool) -> Sequence[Device]:
    """At least one GPU. A software driver counts only if the user named the driver."""
    if not installed(driver):
        raise DeviceError(f"the device {driver!r} needs an extra; install it with: pip install '.[{driver}]'")
    found: Sequence[Device]
    if driver == "cuda":
        from puna.backends.gpu import cuda

        found = cuda.devices()
    else:
        from puna.backends.gpu import webgpu

        found = [device for device in webgpu.devices() if named or not device.imitated]
    if not found:
        raise DeviceError(f"the {driver} driver finds no GPU; install the card's driver, or use the device 'cpu'")
    return found


def verify(device: Device) -> None:
    from puna.backends.gpu import check

    check.verify(device)


def usable(driver: str, named: bool) -> Sequence[Device]:
    """The GPUs, each checked unless that card and driver have passed before with this version of puna."""
    from puna.kernels.cache import ObjectCache

    def passed(device: Device) -> bytes:
        verify(device)
        return b""

    for device in (found := find(driver, named)):
        ObjectCache(device.identity).fetch("the check against the reference", partial(passed, device))
    return found
