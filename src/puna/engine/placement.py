"""Which GPU has which layer, and how much cache there is then room for."""

import logging
import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace

from puna.backends import Backend
from puna.backends.gpu import GpuBackend
from puna.backends.gpu.device import MAX_WORKGROUPS, Device
from puna.backends.gpu.sampling import scratch_bytes as sampling_bytes
from puna.backends.gpu.state import head_words
from puna.backends.gpu.weights import device_bytes
from puna.backends.placed import HOST, PlacedBackend
from puna.engine.memory_plan import (
    STEP_TOKENS,
    GpuPlan,
    Limits,
    Plan,
    capacity,
    encoder_graph_bytes,
    plan_memory,
    scratch_bytes,
)
from puna.errors import ResourceError
from puna.graph.build import Graph, tensors_of
from puna.graph.ops import Attention, ExpertMatMul, MatMul, WriteKVCache
from puna.graph.partition import layers
from puna.graph.step import MAX_RUNS
from puna.graph.storage import state_of
from puna.graph.value import RowKind, Value
from puna.models.trace import DECODER, TracedModel
from puna.nn.vision import EncoderGraph
from puna.state.kv_cache import pages_for

log = logging.getLogger("puna")

_SAFE_SHARE = 0.9  # of a GPU's free memory
_DRIVER = 256 << 20  # that kernels and constants take
_USEFUL_CONTEXT = 8192  # unless more is asked for, layers are not left on the CPU to make room for more
_SPARE = 2  # temporary buffers are not packed as tightly as on the CPU, and some have a second form
_EMBEDDINGS = -1  # as `layers` numbers them


@dataclass
class _Load:
    """Operations that go to one place. Parts that two loads have in common take room once."""

    values: list[Value] = field(default_factory=list)
    weights: dict[Hashable, int] = field(default_factory=dict)
    state: dict[tuple[int, int, Hashable], int] = field(default_factory=dict)  # bytes a page, by model, pool and part
    layers: int = 0  # of the main model
    expert_layers: int = 0

    def add(self, value: Value, model: int) -> None:
        self.values.append(value)
        self.weights |= {tensor.data.ctypes.data: device_bytes(tensor) for tensor in tensors_of(value)}
        if isinstance(op := value.op, WriteKVCache | Attention):
            self.state[model, op.region.cache, op.region] = 4 * op.region.heads * head_words(op.region.head)
        elif kept := state_of(value):
            self.state[model, kept[0], kept[1].start] = kept[1].stop - kept[1].start

    def __or__(self, other: "_Load") -> "_Load":
        counts = self.layers + other.layers, self.expert_layers + other.expert_layers
        return _Load(self.values + other.values, self.weights | other.weights, self.state | other.state, *counts)


@dataclass(frozen=True)
class GpuPlacement:
    devices: dict[int, Device]  # by place
    places: dict[Value, int]
    limits: list[Limits]  # for each model
    layers_left: int  # on the CPU

    def backend(self, open_host: Callable[[], Backend]) -> Backend:
        backends: dict[int, Backend] = {place: GpuBackend(device) for place, device in self.devices.items()}
        return PlacedBackend(backends | ({HOST: open_host()} if HOST in self.places.values() else {}), self.places)

    def announce(self, plan: Plan, model: TracedModel) -> None:
        log.info("running on %s", " and ".join(gpu.name for gpu in plan.gpus))
        left = [value for value, place in self.places.items() if place == HOST]
        if self.layers_left:
            log.warning(
                "%d of %d layers run on the CPU, to fit in the GPU's memory", self.layers_left, model.config.depth
            )
        elif any(isinstance(value.op, ExpertMatMul) for value in left):
            log.warning("experts run on the CPU, to fit in the GPU's memory")
        if model.vision and any(self.places[encoder.graph.values[-1]] == HOST for encoder in model.vision.graphs):
            log.warning("images are encoded on the CPU, to fit in the GPU's memory")


def _widest(graphs: Sequence[Graph], outputs: bool = True) -> int:
    """The most bytes that a row takes in one buffer, with some to spare for padding."""
    widths: Counter[Hashable] = Counter()
    for value in (value for graph in graphs for value in graph.values):
        if value.rows is not RowKind.CONSTANT and (outputs or value.rows is not RowKind.OUTPUTS):
            # The products of one input share a buffer.
            widths[(MatMul, value.inputs[0]) if isinstance(value.op, MatMul) else value] += value.width
    return 4 * max(widths.values(), default=0) * 17 // 16 + 1024


class _Gpu:
    def __init__(self, device: Device, models: list[TracedModel], allowed: int | None, shared: int) -> None:
        self.device = device
        self.models = models
        self.load = _Load()
        free = device.free_memory(enough=allowed and math.ceil((allowed + _DRIVER) / _SAFE_SHARE))
        self.available = min(free, shared) if device.shares_memory else free
        self.room = int(self.available * _SAFE_SHARE) - _DRIVER
        self.room = min(self.room, allowed or self.room)
        self._scratch: dict[int, int] = {}

    def scratch(self, tokens: int) -> int:
        if tokens not in self._scratch:
            sampling = sum(sampling_bytes(graph) for model in self.models for graph in model.graphs)
            self._scratch[tokens] = _SPARE * scratch_bytes(self.models, tokens) + sampling
        return self._scratch[tokens]

    def parts(self, load: _Load, tokens: int) -> list[int]:
        """The bytes of each layer's state for one sequence."""
        pages = [pages_for(model.layout, tokens, STEP_TOKENS) for model in self.models]
        return [size * pages[model][pool] for (model, pool, _), size in load.state.items()]

    def spare(self, load: _Load, tokens: int) -> int:
        return self.room - sum(load.weights.values()) - self.scratch(tokens) - sum(self.parts(load, tokens))

    def takes_rows(self, rows: int, row_bytes: int) -> bool:
        return rows < MAX_WORKGROUPS - 16 and (rows + 16) * row_bytes <= self.device.largest_block

    def allows(self, tokens: int) -> bool:
        """Whether its load fits with a context, in all and in each block."""
        steps = [(capacity(m, tokens), _widest(m.graphs, outputs=DECODER not in m.programs)) for m in self.models]
        largest = max(self.parts(self.load, tokens), default=0)
        fits = largest <= self.device.largest_block and all(self.takes_rows(*step) for step in steps)
        return fits and self.spare(self.load, tokens) >= 0

    def take(self, load: _Load, tokens: int) -> bool:
        if fits := self.spare(self.load | load, tokens) >= 0:
            self.load |= load
        return fits


def _loads(models: list[TracedModel]) -> tuple[list[_Load], list[_Load], _Load]:
    """For each layer and head in order, all but its experts and then those. Last come the embeddings."""
    loads: dict[tuple[int, int], tuple[_Load, _Load]] = defaultdict(lambda: (_Load(), _Load()))
    for m, model in enumerate(models):
        for graph in model.graphs:
            numbers = layers(graph)
            for value in graph.values:
                if value not in numbers:
                    numbers[value] = max((numbers[x] for x in value.inputs), default=_EMBEDDINGS)
                if tensors_of(value) or state_of(value):
                    routed = isinstance(value.op, ExpertMatMul) and value.inputs[1].rows is not RowKind.CONSTANT
                    load = loads[m, numbers[value]][routed]
                    load.add(value, m)
                    in_layer = m == 0 and 0 <= numbers[value] < model.config.depth
                    load.layers = in_layer and not routed
                    load.expert_layers = in_layer and routed
    embeddings, _ = loads.pop((0, _EMBEDDINGS), (_Load(), None))
    return [loads[key][0] for key in sorted(loads)], [loads[key][1] for key in sorted(loads)], embeddings


def _image_load(encoder: EncoderGraph) -> _Load:
    weights: dict[Hashable, int] = {t.data.ctypes.data: device_bytes(t) for t in encoder.graph.tensors}
    return _Load(list(encoder.graph.values), weights | {id(encoder): _SPARE * encoder_graph_bytes(encoder)})


def _fill(gpus: list[_Gpu], loads: list[_Load], tokens: int) -> list[_Load]:
    """Fill each GPU in turn from the last layer back, so that the head samples on one. Returns what is left."""
    left = list(loads)
    for gpu in gpus:
        while left and gpu.take(left[-1], tokens):
            left.pop()
    return left


def _share_out(gpus: list[_Gpu], models: list[TracedModel], tokens: int) -> list[_Load]:
    """Returns what stays on the CPU. A token reads all the rest of a layer but few of its experts, so those go last."""
    dense, experts, embeddings = _loads(models)
    left = _fill(gpus, [layer | own for layer, own in zip(dense, experts)], tokens)
    if left and any(own.values for own in experts):
        for gpu in gpus:
            gpu.load = _Load()
        left = _fill(gpus, dense, tokens)
        left += experts if left else _fill(gpus, experts, tokens)
    used = [gpu for gpu in gpus if gpu.load.values]
    left += [embeddings] if left else _fill(used[-1:], [embeddings], tokens)
    for encoder in models[0].vision.graphs if models[0].vision else ():
        able = [gpu for gpu in gpus if gpu.takes_rows(encoder.most_rows, _widest([encoder.graph]))]
        left += _fill(able, [_image_load(encoder)], tokens)
    return left


def _limits(gpus: list[_Gpu], models: list[TracedModel], tokens: int) -> list[Limits]:
    """Each pool has room for one sequence, and an equal share of what a GPU has to spare."""
    least = [pages_for(model.layout, tokens, STEP_TOKENS) for model in models]
    most: dict[tuple[int, int], list[int]] = defaultdict(list)
    for gpu in gpus:
        sizes: Counter[tuple[int, int]] = Counter()
        for (model, pool, _), size in gpu.load.state.items():
            sizes[model, pool] += size
            most[model, pool] += [gpu.device.largest_block // size] if size else []
        for (model, pool), size in (+sizes).items():
            most[model, pool].append(least[model][pool] + gpu.spare(gpu.load, tokens) // len(sizes) // size)
    largest = min(gpu.device.largest_block for gpu in gpus)
    return [
        Limits(
            [min(most[m, pool], default=None) for pool in (*range(len(model.layout.caches)), -1)],
            max(MAX_RUNS, 1 << (largest // _widest(model.graphs)).bit_length() - 1),
        )
        for m, model in enumerate(models)
    ]


def place(
    models: list[TracedModel], context: int | None, available: int, devices: Sequence[Device], allowed: int | None
) -> tuple[Plan, GpuPlacement]:
    """`available` is the processor's memory, and `allowed` the most to take of each GPU's."""
    gpus = sorted((_Gpu(device, models, allowed, available) for device in devices), key=lambda gpu: -gpu.room)
    left = _share_out(gpus, models, context or min(models[0].config.context, _USEFUL_CONTEXT))
    if not any(gpu.load.layers for gpu in gpus):
        raise ResourceError(
            f"not one layer fits in the {max(0, gpus[0].room) >> 20} MiB that {gpus[0].device.name} has to spare; "
            "close other programs that use it, set a smaller context, or use the device 'cpu'"
        )
    gpus = [gpu for gpu in reversed(gpus) if gpu.load.values]  # in the order of their layers
    if narrow := [gpu.device.name for gpu in gpus if not gpu.allows(1)]:
        raise ResourceError(f"the model is too wide for the buffers that {narrow[0]} allows; use the device 'cpu'")
    places = {value: HOST for load in left for value in load.values}
    places |= {value: HOST + 1 + i for i, gpu in enumerate(gpus) for value in gpu.load.values}
    shared = sum(gpu.room - gpu.spare(gpu.load, 1) for gpu in gpus if gpu.device.shares_memory)
    plan = plan_memory(models, context, available - shared, {v for v, place in places.items() if place != HOST})

    def too_long(tokens: int) -> bool:
        return not all(gpu.allows(tokens) for gpu in gpus)

    tokens = bisect_right(range(1, plan.context), False, key=too_long) if too_long(plan.context) else plan.context
    by_place = {HOST + 1 + i: gpu.device for i, gpu in enumerate(gpus)}
    placement = GpuPlacement(by_place, places, _limits(gpus, models, tokens), sum(load.layers for load in left))
    return replace(plan, context=tokens, gpus=tuple(_summary(gpu, tokens) for gpu in gpus)), placement


def _summary(gpu: _Gpu, tokens: int) -> GpuPlan:
    load = gpu.load
    sizes = gpu.available, sum(load.weights.values()), gpu.scratch(tokens), sum(gpu.parts(load, tokens))
    return GpuPlan(gpu.device.name, load.layers, load.expert_layers, *sizes)
