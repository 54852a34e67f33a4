"""Run a family's forward function once, on symbolic values."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from puna.errors import PunaError, RequestError, UnsupportedError
from puna.gguf import Metadata, ModelFile
from puna.gguf.adapters import AdapterFile
from puna.graph.build import Graph, build, bypassed, source_stores
from puna.graph.layout import Layout
from puna.graph.ops import GraphOutput, Sample
from puna.graph.value import Value, derive, require
from puna.models.adapters import adapt
from puna.models.registry import draft_forward, forward
from puna.models.unfused_graph import UnfusedGraph
from puna.nn import Batch, Config, Task, Weights
from puna.nn.batch import Diffusion, Framing, Outcome, pooling
from puna.nn.drafting import DraftBlock, DraftTarget
from puna.nn.vision import VisionEncoder
from puna.nn.weights import HeadWeights, TensorBinder

LONGEST_MODEL_DRAFT = 7  # tokens from a draft model or from heads, of which no more are then of use

# The names of a model's programs.
ENCODER = "encoder"  # runs whole texts
DECODER = "decoder"  # runs a few tokens at a time, and samples
CROSS_KV = "cross_kv"  # turns a multimodal item's rows into the keys and values that the decoder attends to
TEXT_ONLY = "text_only"  # the decoder, for steps in which no token attends to such an item
DRAFT_CONTEXT = "draft_context"  # turns a model's hidden states into the keys and values of its block draft

_TOKENS = "tokenizer.ggml.tokens"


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
    shares_cache: bool = False  # a head that reads its model's KV cache, and has none of its own
    block: DraftBlock | None = None  # of a head that drafts a whole block at once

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
    head_file: ModelFile | None = None,
) -> TracedModel:
    """`head_file` holds a draft that was trained for this model. With `with_head`, the model's own MTP heads draft."""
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
    stores = source_stores(result)
    if head_file:
        if stores or not outcome.state:
            raise UnsupportedError(f"a {config.architecture} model takes no draft that reads its hidden states")
        keys = {sliding: cached._replace(stored=None) for sliding, cached in outcome.shared_keys.items()}
        target = DraftTarget(Weights(source, config), unfused.stacks[-1].between, outcome.state, keys)
        features, head = _trace_head_file(head_file, target, batch.layout)
        return replace(traced, programs={DECODER: _sampling(result, batch, features)}, heads=(head,))
    heads = tuple(_trace_heads(config, source, kv_type)) if with_head and outcome.state else ()
    decoder = _sampling(result, batch, outcome.state if heads else None)
    if stores and vision:
        text_only = {} if adapters else {TEXT_ONLY: _sampling(bypassed(result, outcome.without_images), batch)}
        return replace(traced, programs={DECODER: decoder, CROSS_KV: build(None, stores), **text_only})
    encoder = {ENCODER: build(None, stores)} if stores else {}
    return replace(traced, programs={**encoder, DECODER: decoder}, heads=heads)


def _sampling(logits: Value, batch: Batch, state: Value | None = None) -> Graph:
    """It also leaves any `state` in the step."""
    effects = [derive(Sample(), logits, width=0)]
    if state:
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
        decoder = _sampling(logits, batch, batch.outcome.state)
        yield TracedModel(config, Task.GENERATE, "none", batch.layout, {DECODER: decoder})


def is_head_file(file: ModelFile) -> bool:
    """Whether a draft is of a kind that is trained for one model."""
    return draft_forward(file.metadata.text("general.architecture")) is not None


def check_same_vocabulary(model: Metadata, draft: Metadata) -> None:
    """Either may have more padding."""
    own = model.texts(_TOKENS)
    theirs = draft.texts(_TOKENS)
    if own[: len(theirs)] != theirs[: len(own)]:
        raise RequestError("the draft model has another vocabulary; choose a small model of the same family")


def _trace_head_file(file: ModelFile, target: DraftTarget, layout: Layout) -> tuple[Value, TracedModel]:
    """What the model must compute for its draft, and the draft, which has the model's vocabulary."""
    model = target.weights.config
    if _TOKENS in file.metadata:
        check_same_vocabulary(model.metadata, file.metadata)
    metadata = Metadata({**file.metadata, _TOKENS: model.metadata[_TOKENS]})
    config = Config(metadata, metadata.text("general.architecture"))
    source = TensorBinder(file.tensors)
    batch = Batch(Layout(layout.kv_type), Outcome(), True, "tokens")
    function = draft_forward(config.architecture)
    assert function
    draft = function(Weights(source, config), config, batch, target)
    source.finish()
    programs = {DECODER: _sampling(draft.logits, batch, draft.state)}
    if draft.context_writes:
        programs[DRAFT_CONTEXT] = build(None, draft.context_writes)
    own = replace(batch.layout, caches=layout.caches) if draft.shares_cache else batch.layout
    head = TracedModel(config, Task.GENERATE, "none", own, programs, shares_cache=draft.shares_cache, block=draft.block)
    return draft.features, head
