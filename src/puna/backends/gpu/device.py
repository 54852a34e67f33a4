"""All that the GPU back end asks of a driver."""

import logging
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from numpy.typing import NDArray

from puna.errors import DeviceError, ResourceError
from puna.kernels.threads import Kernel

LARGEST_BLOCK = (2 << 30) - 256  # bytes; every API takes this much, and its words are counted in 32 bits
MAX_WORKGROUPS = 65535  # along an axis

Grid = tuple[int, int, int]
Opened = TypeVar("Opened")


class Traits(NamedTuple):
    """All that kernels depend on in a device."""

    threads: int  # in the largest workgroup
    arrays: int  # that a kernel may have besides its tables; at least 7
    tensor_cores: bool


class Launch(NamedTuple):
    kernel: Any  # as the driver loaded it
    handles: list[Any]
    grid: Grid


class Device(Protocol):
    """Commands take effect in order. Sizes and offsets are in bytes, and multiples of four."""

    name: str
    identity: str  # also names the driver's version
    traits: Traits
    largest_block: int
    shares_memory: bool  # with the processor
    imitated: bool  # a software driver, which runs on the processor

    def free_memory(self, enough: int | None = None) -> int:
        """The free bytes. A driver that must allocate memory to find out stops at `enough`."""

    def allocate(self, size: int) -> Any:
        """A handle to zeroed memory, which is freed with the handle."""

    def free(self, handle: Any) -> None:
        """Give memory back as soon as earlier commands are done. No recording that used it may be started again."""

    def write(self, handle: Any, offset: int, data: NDArray[Any]) -> None: ...

    def read(self, handle: Any, offset: int, into: NDArray[Any]) -> None:
        """Waits for all earlier commands."""

    def copy(self, to: Any, at: int, source: Any, start: int, size: int) -> None: ...

    def load(self, key: str, trace: Callable[[], Kernel]) -> Any: ...

    def record(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """A function that starts these launches, one after another, each time that it is called."""


def opened(open: Callable[[Any], Opened], cards: Iterable[Any]) -> list[Opened]:
    """Open the usable cards. An unusable one, such as an old display card, is an error only if it is alone."""
    found = []
    errors = []
    for card in cards:
        try:
            found.append(open(card))
        except DeviceError as error:
            errors.append(error)
    if errors and not found:
        raise errors[0]
    for problem in errors:
        logging.getLogger("puna").warning("a GPU is left out: %s", problem)
    return found


def out_of_memory(device: str, size: int = 0) -> ResourceError:
    lack = f", and lacks another {-(-size >> 20)} MiB" if size else ""
    return ResourceError(
        f"{device} has run out of memory{lack}; "
        "close other programs that use it, or set a smaller context or gpu_memory"
    )


@dataclass(eq=False)
class Block:
    """Memory on a device."""

    size: int
    handle: Any = None
    stride: int = 0  # words from one row to the next; with 0, every row is the same one


class Heap:
    """Allocates blocks. `moves` counts those that have grown, after which recorded launches are stale."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.moves = 0
        self._scratch: dict[Hashable, Block] = {}

    def block(self, size: int, stride: int = 0) -> Block:
        size = max(16, -(-size // 16) * 16)
        if size > self.device.largest_block:
            raise ResourceError(
                f"the model needs {size >> 20} MiB in one piece, but {self.device.name} "
                f"allows {self.device.largest_block >> 20} MiB; set a smaller context, or use the device 'cpu'"
            )
        return Block(size, self.device.allocate(size), stride)

    def scratch(self, key: Hashable, size: int) -> Block:
        """Programs run one at a time, so all that ask with the same key get the same block."""
        if key not in self._scratch:
            self._scratch[key] = self.block(size)
        self.grow(self._scratch[key], size, size)
        return self._scratch[key]

    def upload(self, data: NDArray[Any]) -> Block:
        block = self.block(data.nbytes, data.shape[1] if data.ndim == 2 else 0)
        self.device.write(block.handle, 0, data)
        return block

    def grow(self, block: Block, size: int, limit: int) -> None:
        """Make room for `size` bytes and, up to a limit, for more, keeping what the block holds."""
        if size > block.size:
            larger = self.block(max(size, min(2 * block.size, limit)))
            self.device.copy(larger.handle, 0, block.handle, 0, block.size)
            self.device.free(block.handle)
            block.size = larger.size
            block.handle = larger.handle
            self.moves += 1
