"""The memory plan, made before anything is loaded."""

from bisect import bisect_right
from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

from puna.errors import RequestError, ResourceError
from puna.graph.arena import Lifetime, plan
from puna.graph.build import Graph, tensors_of
from puna.graph.step import MAX_RUNS
from puna.graph.storage import state_of
from puna.graph.value import RowKind, Value
from puna.models.trace import DECODER, ENCODER, TEXT_ONLY, TracedModel
from puna.nn.vision import EncoderGraph
from puna.state.kv_cache import bytes_for

STEP_TOKENS = 512
ENCODED_BYTES = 128 << 20  # of the latest images' rows
PREPROCESSED_BYTES = 64 << 20  # of the latest images' views
_RUNTIME = 96 << 20  # the tokenizer, the kernels and the template's process
_SAFE_SHARE = 0.9  # of the available memory
_USEFUL_CONTEXT = 2048  # weights stay in their file rather than leave less than this


def capacity(model: TracedModel, context: int) -> int:
    """The most tokens in a step. An encoder must have its whole text in one, and a decoder a whole span."""
    return max(STEP_TOKENS, context) if ENCODER in model.programs else STEP_TOKENS + model.layout.longest_span


class Limits(NamedTuple):
    """What GPUs allow a model."""

    pages: list[int | None]  # of each pool of the KV cache
    step_tokens: int


NO_LIMITS = Limits([], STEP_TOKENS)


@dataclass(frozen=True)
class GpuPlan:
    name: str
    layers: int
    expert_layers: int  # whose experts it has
    available: int
    weights: int
    scratch: int
    cache: int


@dataclass(frozen=True)
class Plan:
    """Sizes are in bytes, and leave out what is on `gpus`."""

    available: int
    weights: int
    scratch: int
    cache: int  # for one sequence of `context` tokens
    cache_budget: int  # for all sequences
    context: int
    wanted_context: int
    mapped: bool  # the weights do not fit, and part of them is read from their file as it is needed
    gpus: tuple[GpuPlan, ...] = ()
    left_out: tuple[str, ...] = ()  # what came with the model but cannot be used, such as "draft"

    @property
    def fixed(self) -> int:
        """All that the model takes besides its KV cache: weights, scratch, the interpreter and the tokenizer."""
        return int(self.available * _SAFE_SHARE) - self.cache_budget

    @property
    def resident_weights(self) -> int:
        """The weights that stay in memory even when the KV cache is full."""
        return self.fixed - self.scratch - _RUNTIME


def _scratch(graph: Graph, tokens: int, outputs: int) -> int:
    last = {x: i for i, value in enumerate(graph.values) for x in (value, *value.inputs)}
    rows = {RowKind.CONSTANT: 0, RowKind.OUTPUTS: outputs}
    lives = {
        value: Lifetime(4 * value.width * rows.get(value.rows, tokens), i, last[value])
        for i, value in enumerate(graph.values)
    }
    return plan(lives)[1]


def scratch_bytes(models: list[TracedModel], context: int) -> int:
    steps = [(m, capacity(m, context)) for m in models]
    # Short texts run beside a long one that is paused.
    steps += [(m, STEP_TOKENS) for m in models if ENCODER in m.programs and context > STEP_TOKENS]
    sizes = [
        (graph, size, MAX_RUNS if name in (DECODER, TEXT_ONLY) else size)
        for model, size in steps
        for name, graph in model.programs.items()
    ]
    input_embeddings = sum(4 * capacity(m, context) * m.layout.input_embedding_width for m in models)
    return input_embeddings + sum(_scratch(*size) for size in sizes)


def encoder_graph_bytes(encoder: EncoderGraph) -> int:
    """What one graph of a multimodal encoder needs besides its weights."""
    rows = encoder.most_rows
    inputs = 4 * rows * encoder.layout.input_embedding_width
    return inputs + _scratch(encoder.graph, rows, rows) + bytes_for(encoder.layout, rows, rows)


def plan_memory(models: list[TracedModel], context: int | None, available: int, on_gpus: Container[Value] = ()) -> Plan:
    """For a model and any draft model, which have the same context and share the cache budget."""
    trained = models[0].config.context
    if context is not None and context > trained:
        raise RequestError(f"a context of {context} tokens was asked for, but the model was trained on {trained}")
    wanted = context or trained
    encoders = models[0].vision.graphs if models[0].vision else []
    images = sum(map(encoder_graph_bytes, encoders)) + ENCODED_BYTES + PREPROCESSED_BYTES if encoders else 0
    graphs = [g for m in models for g in m.graphs] + [encoder.graph for encoder in encoders]
    own = [value for graph in graphs for value in graph.values if value not in on_gpus]
    weights = sum({t.data.ctypes.data: t.data.size for value in own for t in tensors_of(value)}.values())
    # With any of the cache, all of it is counted: layers share pages, and those share the system's huge pages.
    caches = not on_gpus or any(map(state_of, own))

    def scratch(tokens: int) -> int:
        return images + (scratch_bytes(models, tokens) if weights else 0)

    def cache(tokens: int) -> int:
        return sum(bytes_for(m.layout, tokens, STEP_TOKENS) for m in models if caches and not m.shares_cache)

    def need(tokens: int) -> int:
        return scratch(tokens) + cache(tokens)

    room = int(available * _SAFE_SHARE) - _RUNTIME
    least = min(wanted, _USEFUL_CONTEXT)
    full = need(wanted)
    mapped = weights + need(least) > room
    # Weights that do not fit get half of the rest, and borrow the other half while the KV cache does not use it.
    room -= max(0, min(weights, (room - need(least)) // 2)) if mapped else weights
    fitted = wanted if full <= room else bisect_right(range(1, wanted), room, key=need)
    if not fitted:
        raise ResourceError(
            f"the model needs at least {(need(1) + _RUNTIME) >> 20} MiB besides its weights, "
            f"but only {available >> 20} MiB are available; close other programs or use a smaller model"
        )
    used = scratch(fitted) if fitted < wanted else full - cache(wanted)
    return Plan(available, weights, used, cache(fitted), room - used, fitted, wanted, mapped)
