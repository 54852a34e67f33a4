"""A stand-in for NVIDIA's driver, behind the real cuda-bindings, whose kernels run in `support.ptx`.

Each call first goes to the real binding, which converts its arguments and only then finds that there is no driver.
"""

import ctypes
import ctypes.util
import gc
import itertools
import threading

import numpy as np
import pytest

from support import ptx

driver = pytest.importorskip("cuda.bindings.driver")
cuda = pytest.importorskip("puna.backends.gpu.cuda")

RESULT = driver.CUresult
_WITHOUT_CONTEXT = ("cuInit", "cuDriver", "cuDevice", "cuCtxPush")


class _Refusal(Exception):
    pass


def _host(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class StandIn:
    """Each method returns what the function does after its status."""

    def __init__(self, cards=1, memory=4 << 30, old=()):
        """The cards whose numbers are in `old` are from before Ampere."""
        self.cards = cards
        self.size = memory
        self.old = old
        self.failure = None
        self.memory = [{} for _ in range(cards)]
        self.objects = {}
        self.texts = []
        self.launched = []
        self._numbers = itertools.count(1)
        self._thread = threading.local()

    def __getattr__(self, name):
        real = getattr(driver, name)
        if not name.startswith("cu"):
            return real

        def call(*arguments):
            with pytest.raises(RuntimeError):  # and not TypeError
                real(*arguments)
            assert self._contexts or name.startswith(_WITHOUT_CONTEXT), f"{name} has no context"
            count = real.__doc__.partition("Returns\n-------\n")[2].partition("\n\n")[0].count(" : ")
            try:
                if self.failure and not name.startswith("cuCtx"):
                    raise _Refusal(self.failure)
                results = object.__getattribute__(self, f"_{name}")(*arguments) or ()
            except _Refusal as refusal:
                return refusal.args[0], *[None] * count
            assert len(results) == count, f"{name} has {count} results"
            return RESULT.CUDA_SUCCESS, *results

        return call

    @property
    def _contexts(self):
        return vars(self._thread).setdefault("contexts", [])

    @property
    def _own(self):
        return self.memory[self._contexts[-1]]

    def _new(self, kind, content):
        self.objects[number := next(self._numbers)] = self._contexts[-1], kind, content
        return [kind(number)]

    def _old(self, kind, handle):
        assert isinstance(handle, kind) and self.objects[int(handle)][:2] == (self._contexts[-1], kind)
        return self.objects[int(handle)][2]

    def _bytes(self, address, size):
        found = self._own[address >> 32][address & 0xFFFFFFFF :][:size]
        assert len(found) == size
        return found

    def _cuInit(self, flags):
        if not self.cards:
            raise _Refusal(RESULT.CUDA_ERROR_NO_DEVICE)

    def _cuDriverGetVersion(self):
        return [13000]

    def _cuDeviceGetCount(self):
        return [self.cards]

    def _cuDeviceGet(self, number):
        return [driver.CUdevice(number)]

    def _cuDeviceGetName(self, length, device):
        return [f"Stand-in {int(device)}\0".encode().ljust(length)]

    def _cuDeviceGetAttribute(self, attribute, device):
        major, minor = (7, 5) if int(device) in self.old else (9, 0)
        known = {"COMPUTE_CAPABILITY_MAJOR": major, "COMPUTE_CAPABILITY_MINOR": minor, "INTEGRATED": 0}
        return [known[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]]

    def _cuDevicePrimaryCtxRetain(self, device):
        return [driver.CUcontext(1 + int(device))]

    def _cuCtxPushCurrent(self, context):
        self._contexts.append(int(context) - 1)

    def _cuCtxPopCurrent(self):
        return [driver.CUcontext(1 + self._contexts.pop())]

    def _cuStreamSynchronize(self, stream):
        pass

    def _cuMemGetInfo(self):
        return [self.size - sum(map(len, list(self._own.values()))), self.size]

    def _cuMemAlloc(self, size):
        if size > self._cuMemGetInfo()[0]:
            raise _Refusal(RESULT.CUDA_ERROR_OUT_OF_MEMORY)
        self._own[number := next(self._numbers)] = np.full(size, 255, np.uint8)
        return [driver.CUdeviceptr(number << 32)]

    def _cuMemFree(self, address):
        del self._own[address >> 32]

    def _cuMemsetD8(self, address, byte, size):
        self._bytes(address, size)[:] = byte

    def _cuMemcpyHtoD(self, to, source, size):
        self._bytes(to, size)[:] = _host(source, size)

    def _cuMemcpyDtoH(self, to, source, size):
        _host(to, size)[:] = self._bytes(source, size)

    def _cuMemcpyDtoD(self, to, source, size):
        self._bytes(to, size)[:] = self._bytes(source, size)

    def _cuModuleLoadData(self, image):
        self.texts.append(ctypes.string_at(image).decode())
        return self._new(driver.CUmodule, self.texts[-1])

    def _cuModuleGetFunction(self, module, name):
        text = self._old(driver.CUmodule, module)
        assert f".entry {name.decode()}(" in text
        return self._new(driver.CUfunction, ptx.Kernel(text))

    def _cuGraphCreate(self, flags):
        return self._new(driver.CUgraph, [])

    def _cuGraphAddKernelNode(self, graph, after, count, node):
        nodes = self._old(driver.CUgraph, graph)
        kernel = self._old(driver.CUfunction, node.func)
        assert [int(x) for x in after[:count]] == [x[0] for x in nodes[-1:]], "a launch may overtake the one before"
        assert (node.blockDimY, node.blockDimZ, node.sharedMemBytes) == (1, 1, 0)
        pointers = _host(node.kernelParams, 8 * len(kernel.parameters)).view(np.uint64).tolist()
        arguments = [ctypes.c_uint64.from_address(pointer).value for pointer in pointers]
        grid = node.gridDimX, node.gridDimY, node.gridDimZ
        assert min(grid) > 0
        nodes.append((next(self._numbers), kernel, grid, node.blockDimX, arguments))
        return [driver.CUgraphNode(nodes[-1][0])]

    def _cuGraphInstantiate(self, graph, flags):
        return self._new(driver.CUgraphExec, list(self._old(driver.CUgraph, graph)))

    def _cuGraphLaunch(self, ready, stream):
        self.launched.append((int(ready), len(nodes := self._old(driver.CUgraphExec, ready))))
        for _, kernel, *launch in nodes:
            kernel.launch(*launch, dict(self._own))

    def _cuGraphDestroy(self, graph):
        del self.objects[int(graph)]

    _cuGraphExecDestroy = _cuGraphDestroy


def stand_in(**settings):
    """Puts a new stand-in behind the CUDA driver."""
    if ctypes.util.find_library("cuda"):
        pytest.skip("the stand-in must not call a real driver; benchmarks/gpu.py tests that")
    cuda._open.cache_clear()
    gc.collect()  # what the last one made must be given back to it
    cuda.driver = StandIn(**settings)
    return cuda.driver
