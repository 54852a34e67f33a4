"""How a model is to be loaded."""

import os
from typing import Annotated, Literal

import msgspec

from puna.backends import devices
from puna.errors import RequestError

Positive = Annotated[int, msgspec.Meta(ge=1)]


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    threads: Annotated[int, msgspec.Meta(ge=1, le=1024)] | None = None
    context: Positive | None = None
    memory: Positive | None = None
    device: Literal["auto", "cpu", "cuda", "webgpu", "reference"] = "auto"
    gpu_memory: Positive | None = None
    speculate: bool = True
    kv_type: Literal["f16", "q8_0", "q4_0"] = "f16"
    image_tokens: Positive | None = None

    @property
    def wanted_device(self) -> str:
        """`device`, or for "auto" what the environment names."""
        if self.device != "auto":
            return self.device
        if (device := os.environ.get("PUNA_DEVICE", "").lower() or "auto") not in ("auto", "cpu", *devices.DRIVERS):
            raise RequestError(f"PUNA_DEVICE is {device!r}; set it to auto, cpu, {' or '.join(devices.DRIVERS)}")
        return device
