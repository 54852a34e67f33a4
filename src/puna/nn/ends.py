"""Where a model begins and ends: embeddings and heads.

A drafting head is one more layer of its family between other ends, so these blocks make it of any forward function.
"""

from typing import Literal

from puna.graph.ops import Embed, GraphInput, InputEmbeddings, SelectOutputs
from puna.graph.value import RowKind, Value, require
from puna.nn.batch import Batch, Task, pooling
from puna.nn.functions import Activation, side_by_side, sigmoid, tanh
from puna.nn.layers import linear, product, rms_norm
from puna.nn.weights import Weights


def _look_up(
    w: Weights, batch: Batch, entries: int, field: Literal["id", "position", "segment"], width: int | None = None
) -> Value:
    width = width or w.config.width
    return Value(Embed(w.matrix(entries, width), field), (), width, batch.rows)


def input_embeddings(batch: Batch, first: int, width: int, otherwise: Value | None = None) -> Value:
    """Columns of the rows that come with some tokens, such as an image's. Other tokens get `otherwise`, or zeros."""
    require(first + width <= batch.layout.input_embedding_width, "the rows of its images are too narrow")
    return Value(InputEmbeddings(first), (otherwise,) if otherwise else (), width, batch.rows)


def embed(w: Weights, batch: Batch, width: int | None = None, scale: float = 1) -> Value:
    """An image's rows, which are not scaled, take the place of those of the main table: the one given no `width`.

    In a drafting head, each token is merged with the hidden state from which it was picked.
    """
    if (nextn := batch.nextn) is None:
        x = _look_up(w, batch, w.config.vocabulary, "id", width) * scale
        return input_embeddings(batch, 0, x.width, x) if batch.layout.input_embedding_width and width is None else x
    x = _look_up(nextn.embed_tokens or w, batch, w.config.vocabulary, "id") * scale
    state = Value(GraphInput(), (), x.width, batch.rows)
    return linear(nextn.eh_proj, side_by_side([rms_norm(nextn.enorm, x), rms_norm(nextn.hnorm, state)]), x.width)


def embed_positions(w: Weights, batch: Batch) -> Value:
    return _look_up(w, batch, w.config.context, "position")


def embed_segments(w: Weights, batch: Batch) -> Value:
    return _look_up(w, batch, w.config.metadata.integer("tokenizer.ggml.token_type_count", low=1), "segment")


def _wanted(x: Value) -> Value:
    return Value(SelectOutputs(), (x,), x.width, RowKind.OUTPUTS)


def logits(w: Weights, x: Value) -> Value:
    """A file without a head of its own uses the embeddings."""
    vocabulary = w.config.vocabulary
    if w.output:
        return linear(w.output, _wanted(x), vocabulary)
    return product(w.token_embd, _wanted(x), vocabulary)


def head(w: Weights, x: Value, batch: Batch, adjust: Activation = lambda logits: logits) -> Value:
    """A decoder's last norm and its adjusted logits, or its embeddings if the file says how to pool them."""
    if (nextn := batch.nextn) is not None:
        x = rms_norm(nextn.shared_head_norm or w.output_norm, x)
        batch.outcome.state = _wanted(x)
        own = nextn.shared_head_head
        return adjust(linear(own, _wanted(x), w.config.vocabulary) if own else logits(w, x))
    batch.outcome.state = x = rms_norm(w.output_norm, x)
    if pooling(w.config) == "none":
        return adjust(logits(w, x))
    w.output.discard()
    return encoder_head(w, x, batch)


def encoder_head(w: Weights, x: Value, batch: Batch) -> Value:
    """The states of the tokens, which the caller pools, or their scores if the file has a classifier."""
    x = _wanted(x)
    outcome = batch.outcome
    stated = pooling(w.config)
    if w.cls or w.cls.output:
        outcome.task = Task.RERANK
        outcome.pooling = "last" if batch.causal else "cls"
    else:
        outcome.task = Task.EMBED
        outcome.pooling = "mean" if stated in ("none", "rank") else stated
    labels = w.config.metadata.texts(w.config.key("classifier.output_labels"), ["score"])
    if w.cls:
        x = tanh(linear(w.cls, x, x.width))
    if not w.cls.output:
        return x
    scores = linear(w.cls.output, x, len(labels))
    if labels != ["yes", "no"]:
        return scores
    yes, no = scores.split(1, 1)  # a language model's logits of two words, whose score is the chance of the first
    return sigmoid(yes - no)
