"""Run a family's forward function once, on symbolic values."""

from dataclasses import dataclass

from puna.gguf import Metadata
from puna.graph.build import Graph, build, source_stores
from puna.graph.layout import Layout
from puna.graph.ops import Sample
from puna.graph.value import derive, require
from puna.models.registry import forward
from puna.nn import Batch, Config, Task, Weights
from puna.nn.batch import Diffusion, Outcome, pooling
from puna.nn.weights import Source


@dataclass(frozen=True)
class Traced:
    config: Config
    task: Task
    pooling: str
    layout: Layout
    decoder: Graph | None  # runs a few tokens at a time, and samples
    encoder: Graph | None  # runs whole texts
    diffusion: Diffusion | None = None  # then the encoder samples, and there is no decoder

    @property
    def graphs(self) -> list[Graph]:
        return [graph for graph in (self.encoder, self.decoder) if graph]


def trace(metadata: Metadata, source: Source, kv_type: str = "f16") -> Traced:
    config = Config(metadata, metadata.text("general.architecture"))
    function, causal = forward(config.architecture), config.flag("attention.causal", True)
    batch = Batch(Layout(kv_type), Outcome(), causal, "tokens" if causal and pooling(config) == "none" else "step")
    result = function(Weights(source, config), config, batch)
    source.finish()
    if batch.outcome.task is not Task.GENERATE:
        return Traced(config, batch.outcome.task, batch.outcome.pooling, batch.layout, None, build(result))
    sampling = build(result, [derive(Sample(), result, width=0)])
    if batch.outcome.diffusion:
        return Traced(config, Task.GENERATE, "none", batch.layout, None, sampling, batch.outcome.diffusion)
    require(batch.holds == "tokens", "it generates text, yet its attention is not causal")
    stores = source_stores(result)
    return Traced(config, Task.GENERATE, "none", batch.layout, sampling, build(None, stores) if stores else None)
