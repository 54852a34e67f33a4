"""A graph cut into segments gives the bits of the whole, when each place has only its own weights and state."""

from dataclasses import replace

import numpy as np
import pytest
from support.stepping import ids
from support.tiny import FAMILIES, VARIANTS, tiny
from support.variants import diffusion

from puna import gguf
from puna.backends import Memory
from puna.engine.loading import open_backend
from puna.engine.runner import Runner
from puna.engine.runs import Run
from puna.graph.ops import ExpertMatMul
from puna.graph.partition import layers, partition, with_own_state
from puna.models.trace import DECODER, ENCODER, trace
from puna.nn.weights import TensorBinder
from puna.options.loading import Settings
from puna.state.kv_cache import KVCacheManager

DECODERS = [name for name in FAMILIES if VARIANTS[name].output == "logits" and name not in diffusion.VARIANTS]
PLACINGS = {
    "a place for each layer": lambda value, layer: layer + 1,
    "experts apart": lambda value, layer: isinstance(value.op, ExpertMatMul),
    "back and forth": lambda value, layer: layer % 2,
}


def traced(name):
    file = gguf.read(tiny(name).gguf)
    return trace(file.metadata, TensorBinder(file.tensors))


def cut(graph, placing):
    return partition(graph, {value: int(placing(value, layer)) for value, layer in layers(graph).items()})


class Scattered:
    """A back end that runs each segment on the state of its place, and spoils the columns that it does not pass on."""

    def __init__(self, model, placing, backend):
        self.parts = {id(graph): cut(graph, placing) for graph in model.graphs}
        self.backend = backend
        self.local = {}
        segments = [segment for part in self.parts.values() for segment in part.segments]
        for place in {segment.place for segment in segments}:
            own = [segment for segment in segments if segment.place == place]
            graphs, layout = with_own_state([segment.graph for segment in own], model.layout)
            pages = [np.full((16, cache.page_bytes), 255, np.uint8) for cache in layout.caches]
            memory = Memory(pages, np.full((8, layout.slot_floats), np.nan, np.float32))
            self.local |= {id(segment): (graph, memory) for segment, graph in zip(own, graphs)}
        width = max(part.state_width for part in self.parts.values())
        self.model = replace(model, layout=replace(model.layout, state_width=width))

    def compile(self, graph, step, memory):
        segments = self.parts[id(graph)].segments
        programs = [self.backend.compile(own, step, state) for own, state in (self.local[id(s)] for s in segments)]

        class Chain:
            def run(self):
                for segment, program in zip(segments, programs):
                    result = program.run()
                    before = step.states.copy()
                    step.states[:] = np.nan
                    for columns in segment.passed:
                        step.states[:, columns] = before[:, columns]
                return result

        return Chain()


def logits(model, backend):
    """Of two sequences in the same steps: a prompt in two chunks, then single tokens."""
    runner = Runner(model, backend, 128, KVCacheManager(model.layout, 1 << 24))
    texts = [ids(80), ids(80, seed=1)]
    results = []
    kv_cache = runner.kv_cache
    sequences = [kv_cache.empty() for _ in texts]
    if ENCODER in model.programs:
        assert all(kv_cache.reserve_source(sequence, 9) for sequence in sequences)
        runner.run([Run(sequence, text, 0, 9, program=ENCODER) for sequence, text in zip(sequences, texts)])
    for start, end in [(0, 30), (30, 70), (70, 71), (71, 72)]:
        assert all(kv_cache.reserve(sequence, end) for sequence in sequences)
        runs = [Run(sequence, text, start, end, range(end - 1, end)) for sequence, text in zip(sequences, texts)]
        results.append(runner.run(runs).values[:2].copy())
        for sequence in sequences:
            kv_cache.commit(sequence, end)
    return np.array(results)


@pytest.mark.parametrize(("name", "device"), [*((name, "cpu") for name in DECODERS), ("llama", "reference")])
def test_segments_give_the_bits_of_the_whole(name, device):
    model = traced(name)
    backend = open_backend(Settings(device=device, threads=2))
    expected = logits(model, backend)
    assert np.isfinite(expected).all()
    for placing in PLACINGS.values():
        scattered = Scattered(model, placing, backend)
        np.testing.assert_array_equal(logits(scattered.model, scattered), expected)


@pytest.mark.parametrize("name", DECODERS)
def test_layers_in_order_give_each_place_one_segment_with_its_own_weights(name):
    graph = traced(name).programs[DECODER]
    numbers = layers(graph)
    segments = cut(graph, PLACINGS["a place for each layer"]).segments
    assert [segment.place - 1 for segment in segments] == sorted(set(numbers.values()))
    for segment in segments[1:-1]:
        assert all(f"blk.{segment.place - 1}." in tensor.name for tensor in segment.graph.tensors)
    assert sum(len(segment.graph.tensors) for segment in segments) == len(graph.tensors)


def test_an_ordinary_model_passes_one_row_and_shares_out_its_state():
    model = traced("llama")
    first, second = cut(model.programs[DECODER], lambda value, layer: layer > 0).segments
    assert (first.passed, second.passed) == ([slice(0, model.config.width)], [])
    for segment in (first, second):
        _, layout = with_own_state([segment.graph], model.layout)
        assert 2 * layout.caches[0].page_bytes == model.layout.caches[0].page_bytes
