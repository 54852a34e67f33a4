"""The CUDA driver. It needs only NVIDIA's display driver, which compiles the PTX, and replays each step as a graph."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

from puna.backends.gpu.device import LARGEST_BLOCK, Launch, Traits, opened, out_of_memory
from puna.errors import DeviceError
from puna.kernels.cache import ObjectCache
from puna.kernels.ir import ENTRY
from puna.kernels.native import LLVM_VERSION
from puna.kernels.ptx import OLDEST, compile_ptx
from puna.kernels.threads import Kernel

_STREAM = 0  # the default one, which orders copies with launches
_NO_FLAGS = 0


class _Failure(DeviceError):
    def __init__(self, function: str, status: Any) -> None:
        super().__init__(f"CUDA failed in {function} with {status.name}; use the device 'webgpu' or 'cpu'")
        self.status = status


def _call(function: str, *arguments: Any) -> Any:
    """The first result of a function of the driver API."""
    status, *results = getattr(driver, function)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise _Failure(function, status)
    return results[0] if results else None


def devices() -> list["CudaDevice"]:
    """All that CUDA_VISIBLE_DEVICES allows."""
    try:
        _call("cuInit", _NO_FLAGS)
    except RuntimeError as error:  # from the bindings, which look for the driver's library now
        raise DeviceError(
            "NVIDIA's driver is not installed; install it, or use the device 'webgpu' or 'cpu'"
        ) from error
    return opened(_open, range(_call("cuDeviceGetCount")))


@cache
def _open(number: int) -> "CudaDevice":
    return CudaDevice(number)


class _Owned:
    """Something of the driver's, which a function of the driver API ends when it is no longer used."""

    def __init__(self, device: "CudaDevice", handle: Any, end: str) -> None:
        self.handle = handle
        self.end = weakref.finalize(self, device.end, end, handle)
        self.end.atexit = False


class CudaDevice:
    def __init__(self, number: int) -> None:
        self._device = _call("cuDeviceGet", number)
        card = _call("cuDeviceGetName", 256, self._device).split(b"\0")[0].decode()
        self.name = f"{card} through CUDA"
        self.identity = f"{self.name}, driver {_call('cuDriverGetVersion')}"
        if (capability := tuple(self._attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))) < OLDEST:
            has, needs = (".".join(map(str, version)) for version in (capability, OLDEST))
            raise DeviceError(f"{card} has compute capability {has}, and puna needs {needs}; use the device 'webgpu'")
        self.traits = Traits(threads=1024, arrays=32, tensor_cores=True)
        self.largest_block = LARGEST_BLOCK
        self.shares_memory = bool(self._attribute("INTEGRATED"))
        self.imitated = False
        self._cache = ObjectCache(f"LLVM {LLVM_VERSION} for PTX")
        self._functions: dict[str, tuple[Any, int]] = {}

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return _call("cuDeviceGetAttribute", attribute, self._device)

    @cached_property
    def _context(self) -> Any:
        return _call("cuDevicePrimaryCtxRetain", self._device)

    def _call(self, function: str, *arguments: Any, size: int = 0) -> Any:
        """From any thread, whose own context is left as it was. Contexts, kernels and graphs take memory too."""
        try:
            _call("cuCtxPushCurrent", self._context)
            try:
                return _call(function, *arguments)
            finally:
                driver.cuCtxPopCurrent()
        except _Failure as error:
            if error.status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise out_of_memory(self.name, size) from error
            raise

    def end(self, function: str, handle: Any) -> None:
        with suppress(DeviceError):  # after a kernel's fault, which has been reported, every call fails
            self._call("cuStreamSynchronize", _STREAM)  # commands may still be using it
            self._call(function, handle)

    def free_memory(self, enough: int | None = None) -> int:
        return self._call("cuMemGetInfo")

    def allocate(self, size: int) -> _Owned:
        memory = _Owned(self, int(self._call("cuMemAlloc", size, size=size)), "cuMemFree")
        self._call("cuMemsetD8", memory.handle, 0, size)
        return memory

    def free(self, handle: _Owned) -> None:
        handle.end()

    def write(self, handle: _Owned, offset: int, data: NDArray[Any]) -> None:
        self._call("cuMemcpyHtoD", handle.handle + offset, data.ctypes.data, data.nbytes)

    def read(self, handle: _Owned, offset: int, into: NDArray[Any]) -> None:
        self._call("cuMemcpyDtoH", into.ctypes.data, handle.handle + offset, into.nbytes)

    def copy(self, to: _Owned, at: int, source: _Owned, start: int, size: int) -> None:
        self._call("cuMemcpyDtoD", to.handle + at, source.handle + start, size)

    def load(self, key: str, trace: Callable[[], Kernel]) -> tuple[Any, int]:
        """The function, and the threads in its workgroups."""

        def build() -> bytes:
            kernel = trace()
            return f"{kernel.threads}\n{compile_ptx(kernel)}\0".encode()

        if key not in self._functions:
            threads, _, text = self._cache.fetch(key, build).partition(b"\n")
            image = np.frombuffer(text, np.uint8)
            module = self._call("cuModuleLoadData", image.ctypes.data)
            self._functions[key] = self._call("cuModuleGetFunction", module, ENTRY.encode()), int(threads)
        return self._functions[key]

    def record(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """The graph is built node by node, since capturing a stream would clash with other threads' use of CUDA."""
        graph = _Owned(self, self._call("cuGraphCreate", _NO_FLAGS), "cuGraphDestroy")
        last = list[Any]()
        for launch in launches:
            addresses = np.array([memory.handle for memory in launch.handles], np.uint64)
            pointers = addresses.ctypes.data + 8 * np.arange(len(addresses), dtype=np.uint64)
            node = driver.CUDA_KERNEL_NODE_PARAMS()
            node.func = launch.kernel[0]
            node.kernelParams = pointers.ctypes.data
            node.gridDimX, node.gridDimY, node.gridDimZ = launch.grid
            node.blockDimX = launch.kernel[1]
            node.blockDimY = 1
            node.blockDimZ = 1
            last = [self._call("cuGraphAddKernelNode", graph.handle, last, len(last), node)]
        ready = _Owned(self, self._call("cuGraphInstantiate", graph.handle, _NO_FLAGS), "cuGraphExecDestroy")
        return lambda: self._call("cuGraphLaunch", ready.handle, _STREAM)
