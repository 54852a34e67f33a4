"""The WebGPU driver, which reaches Metal, Vulkan and DirectX through wgpu."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import wgpu
from numpy.typing import NDArray

from puna.backends.gpu.device import LARGEST_BLOCK, Launch, Traits, opened, out_of_memory
from puna.errors import DeviceError, ResourceError
from puna.kernels.ir import ENTRY
from puna.kernels.threads import Kernel
from puna.kernels.wgsl import shader
from puna.system import available_memory

_KINDS = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")  # the best is first
_BINDINGS = "max-storage-buffers-per-shader-stage"
_MAX_BINDINGS = 24  # Metal may have only the 8 that WebGPU promises
_NEEDS = {
    _BINDINGS: 8,
    "max-compute-workgroup-storage-size": 32 << 10,
    "max-compute-invocations-per-workgroup": 256,
}
_SIZES = ("max-storage-buffer-binding-size", "max-buffer-size")
_USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_SUBMITTED_TOGETHER = 32  # launches; the GPU starts on these while the next are encoded
_STAGED = 256 << 20  # bytes of uploads that may wait in the processor's memory
_NO_MEMORY = "Not enough memory"  # wgpu-native says so in an error of validation
_PROBE = 128 << 20
_MAX_PROBED = 256 << 30


class _Pipeline(NamedTuple):
    pipeline: Any
    layout: Any
    tables: list[Any]


@cache
def adapters() -> list[Any]:
    from wgpu.backends.wgpu_native.extras import set_instance_extras

    with suppress(RuntimeError):  # the application has already set wgpu up its own way
        set_instance_extras(["Primary"], budget_for_device_creation=95)
    found = [adapter for adapter in wgpu.gpu.enumerate_adapters_sync() if "GL" not in adapter.info["backend_type"]]
    found.sort(
        key=lambda adapter: (_KINDS.index(adapter.info["adapter_type"]), adapter.info["backend_type"] == "D3D12")
    )
    # Windows lists each card under two APIs.
    return [adapter for adapter in found if adapter.info["backend_type"] == found[0].info["backend_type"]]


def devices() -> list["WebGpuDevice"]:
    """Those of the best kind that there is, which may be a driver that runs on the processor."""
    best = (adapter for adapter in adapters() if adapter.info["adapter_type"] == adapters()[0].info["adapter_type"])
    return opened(_open, best)


@cache
def _open(adapter: Any) -> "WebGpuDevice":
    return WebGpuDevice(adapter)


class WebGpuDevice:
    def __init__(self, adapter: Any) -> None:
        info = adapter.info
        limits = adapter.limits
        self.name = f"{info['device']} through WebGPU on {info['backend_type']}"
        self.identity = f"{self.name}, {info['description']}, wgpu {wgpu.__version__}"
        for limit, least in _NEEDS.items():
            if limits[limit] < least:
                raise DeviceError(f"{self.name} has a {limit} of {limits[limit]}, and puna needs {least}")
        taken = _NEEDS | {size: limits[size] for size in _SIZES} | {_BINDINGS: min(limits[_BINDINGS], _MAX_BINDINGS)}
        self.traits = Traits(threads=256, arrays=taken[_BINDINGS] - 1, tensor_cores=False)
        self.largest_block = min(LARGEST_BLOCK, *(limits[size] for size in _SIZES))
        self.shares_memory = info["adapter_type"] != "DiscreteGPU"
        self.imitated = info["adapter_type"] == "CPU"
        try:
            self._device = adapter.request_device_sync(required_limits=taken)
        except RuntimeError as error:
            raise DeviceError(f"{self.name} cannot be opened: {' '.join(str(error).split())}") from error
        self._queue = self._device.queue
        self._staged = 0
        self._pipelines: dict[str, _Pipeline] = {}

    @contextmanager
    def _reporting(self, size: int = 0) -> Iterator[None]:
        try:
            yield
        except wgpu.GPUError as error:
            if isinstance(error, MemoryError) or _NO_MEMORY in str(error):
                raise out_of_memory(self.name, size) from error
            raise DeviceError(f"{self.name} failed: {' '.join(str(error).split())}") from error

    def free_memory(self, enough: int | None = None) -> int:
        """WebGPU does not say, so a card with memory of its own is asked for more until it refuses."""
        if self.shares_memory:
            return available_memory() * 3 // 4  # systems keep about a quarter from the GPU
        taken: list[Any] = []
        with suppress(ResourceError):
            while len(taken) * _PROBE < (enough or _MAX_PROBED):
                taken.append(self.allocate(_PROBE))
        for buffer in taken:
            buffer.destroy()
        self._finish()
        return len(taken) * _PROBE

    def allocate(self, size: int) -> Any:
        with self._reporting(size):
            return self._device.create_buffer(size=size, usage=_USAGE)

    def free(self, handle: Any) -> None:
        handle.destroy()
        self._finish()

    def write(self, handle: Any, offset: int, data: NDArray[Any]) -> None:
        with self._reporting(data.nbytes):
            self._queue.write_buffer(handle, offset, data.reshape(-1).view(np.uint8))
        self._staged += data.nbytes
        if self._staged > _STAGED:
            self._finish()

    def _finish(self) -> None:
        self.read(self.allocate(4), 0, np.zeros(1, np.uint32))

    def read(self, handle: Any, offset: int, into: NDArray[Any]) -> None:
        with self._reporting(into.nbytes):
            into.reshape(-1).view(np.uint8)[:] = self._queue.read_buffer(handle, offset, into.nbytes)
        self._staged = 0

    def copy(self, to: Any, at: int, source: Any, start: int, size: int) -> None:
        with self._reporting():
            encoder = self._device.create_command_encoder()
            if to is source:  # which WebGPU forbids
                encoder.copy_buffer_to_buffer(to, start, source := self.allocate(size), 0, size)
                start = 0
            encoder.copy_buffer_to_buffer(source, start, to, at, size)
            self._queue.submit([encoder.finish()])

    def load(self, key: str, trace: Callable[[], Kernel]) -> _Pipeline:
        if key not in self._pipelines:
            with self._reporting():
                self._pipelines[key] = self._build(trace())
        return self._pipelines[key]

    def _build(self, kernel: Kernel) -> _Pipeline:
        text, writes, data = shader(kernel)
        tables = [self._device.create_buffer_with_data(data=data, usage=_USAGE)] if data else []
        kinds = ["storage" if written else "read-only-storage" for written in writes + [False] * len(tables)]
        entries = [
            {"binding": i, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for i, kind in enumerate(kinds)
        ]
        layout = self._device.create_bind_group_layout(entries=entries)
        pipeline = self._device.create_compute_pipeline(
            layout=self._device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": self._device.create_shader_module(code=text), "entry_point": ENTRY},
        )
        return _Pipeline(pipeline, layout, tables)

    def record(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """A command buffer can be submitted only once, so only the bindings are kept."""
        with self._reporting():
            bound = [(launch.kernel.pipeline, self._bind(launch), launch.grid) for launch in launches]

        @self._reporting()
        def start() -> None:
            for first in range(0, len(bound), _SUBMITTED_TOGETHER):
                encoder = self._device.create_command_encoder()
                commands = encoder.begin_compute_pass()
                for pipeline, bindings, grid in bound[first : first + _SUBMITTED_TOGETHER]:
                    commands.set_pipeline(pipeline)
                    commands.set_bind_group(0, bindings)
                    commands.dispatch_workgroups(*grid)
                commands.end()
                self._queue.submit([encoder.finish()])

        return start

    def _bind(self, launch: Launch) -> Any:
        buffers = [*launch.handles, *launch.kernel.tables]
        entries = [{"binding": i, "resource": {"buffer": buffer}} for i, buffer in enumerate(buffers)]
        return self._device.create_bind_group(layout=launch.kernel.layout, entries=entries)
