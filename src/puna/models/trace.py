"""Run a family's forward function once, on symbolic values."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from puna.errors import PunaError
from puna.gguf import Metadata
from puna.gguf.adapters import AdapterFile
from puna.graph.build import Graph, build, bypassed, source_stores
from puna.graph.layout import Layout
from puna.graph.ops import GraphOutput, Sample
from puna.graph.value import Value, derive, require
from puna.models.adapters import adapt
from puna.models.registry import forward
from puna.models.unfused_graph import UnfusedGraph
from puna.nn import Batch, Config, Task, Weights
from puna.nn.batch import Diffusion, Framing, Outcome, pooling
from puna.nn.vision import VisionEncoder
from puna.nn.weights import HeadWeights, TensorBinder

LONGEST_MODEL_DRAFT = 7  # tokens from a draft model or from heads, of which no more are then of use

# The names of a model's programs.
ENCODER = "encoder"  # runs whole texts
DECODER = "decoder"  # runs a few tokens at a time, and samples
CROSS_KV = "cross_kv"  # turns a multimodal item's rows into the keys and values that the decoder attends to
TEXT_ONLY = "text_only"  # the decoder, for steps in which no token attends to such an item


@dataclass(frozen=True)
class TracedModel:
    config: Config
    task: Task
    pooling: str
    layout: Layout
    programs: dict[str, Graph]
    diffusion: Diffusion | None = None  # then the encoder samples, and there is no decoder
    # From a hidden state and the token picked from it, each of these drafts the next token.
    heads: tuple["TracedModel", ...] = ()
    vision: VisionEncoder | None = None
    unfused: UnfusedGraph | None = None  # of any but a drafting head
    framing: Framing | None = None

    @property
    def graphs(self) -> list[Graph]:
        return list(self.programs.values())


def trace(
    metadata: Metadata,
    source: TensorBinder,
    kv_type: str = "f16",
    with_head: bool = False,
    vision: VisionEncoder | None = None,
    context: int | None = None,
    adapters: Sequence[AdapterFile] = (),
) -> TracedModel:
    config = Config(metadata, metadata.text("general.architecture"), loaded_context=context)
    function = forward(config.architecture)
    causal = config.flag("attention.causal", True)
    batch = Batch(Layout(kv_type), Outcome(), causal, "tokens" if causal and pooling(config) == "none" else "step")
    if vision:
        batch.layout.input_embedding_width = vision.width
        batch.layout.longest_span = vision.longest_span
    result = function(Weights(source, config), config, batch)
    source.finish()
    outcome = batch.outcome
    unfused = UnfusedGraph.of(result, source.applied)
    if adapters:
        new = adapt(unfused, adapters, config.architecture, source.tensors)
        result = new[result]
        unfused = unfused.mapped(new)
        outcome.state = outcome.state and new[outcome.state]
        batch.layout.adapters = len(adapters)
    traced = TracedModel(config, outcome.task, outcome.pooling, batch.layout, {}, vision=vision, unfused=unfused)
    if outcome.task is not Task.GENERATE:
        return replace(traced, programs={ENCODER: build(result)}, framing=outcome.framing)
    if outcome.diffusion:
        return replace(traced, programs={ENCODER: _sampling(result, batch)}, diffusion=outcome.diffusion)
    require(batch.holds == "tokens", "it generates text, yet its attention is not causal")
    heads = tuple(_trace_heads(config, source, kv_type)) if with_head and outcome.state else ()
    decoder = _sampling(result, batch, keep=bool(heads))
    stores = source_stores(result)
    if stores and vision:
        text_only = {} if adapters else {TEXT_ONLY: _sampling(bypassed(result, outcome.without_images), batch)}
        return replace(traced, programs={DECODER: decoder, CROSS_KV: build(None, stores), **text_only})
    encoder = {ENCODER: build(None, stores)} if stores else {}
    return replace(traced, programs={**encoder, DECODER: decoder}, heads=heads)


def _sampling(logits: Value, batch: Batch, keep: bool = False) -> Graph:
    """With `keep`, it also leaves its hidden states in the step."""
    effects = [derive(Sample(), logits, width=0)]
    if keep and (state := batch.outcome.state):
        effects.append(derive(GraphOutput(), state, width=0))
        batch.layout.state_width = state.width
    return build(logits, effects)


def _trace_heads(config: Config, source: TensorBinder, kv_type: str) -> Iterator[TracedModel]:
    """The model is whole without its drafting heads, so one that cannot be used is only warned of."""
    if not config.count("nextn_predict_layers", 0, low=0):
        return
    for layer in Weights(source, config).stacks()[1][:LONGEST_MODEL_DRAFT]:
        if not layer.nextn.eh_proj:  # some files state a head that was taken out of them
            return
        batch = Batch(Layout(kv_type), Outcome(), True, "tokens", nextn=layer.nextn)
        layer.expect()
        try:
            logits = forward(config.architecture)(HeadWeights(source, layer.config), config, batch)
            source.finish()
        except PunaError as error:
            logging.getLogger("puna").warning("the model's drafting head is not used: %s", error)
            return
        yield TracedModel(config, Task.GENERATE, "none", batch.layout, {DECODER: _sampling(logits, batch, keep=True)})
