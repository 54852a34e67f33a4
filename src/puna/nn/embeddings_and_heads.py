"""The two ends of a model: its embeddings, and its LM, pooling or classifier head.

A multi-token prediction (MTP) head is one more layer of its family, with an input and an output of its own. These
blocks supply both, so any forward function can be traced as an MTP head.
"""

from typing import Literal

from puna.graph.ops import Embed, GraphInput, InputEmbeddings, SelectOutputs
from puna.graph.value import RowKind, Value, require
from puna.nn.batch import Batch, Task, pooling
from puna.nn.functions import Activation, concat, sigmoid, tanh
from puna.nn.layers import linear, matmul, rms_norm
from puna.nn.weights import Weights


def _look_up(
    w: Weights, batch: Batch, entries: int, field: Literal["id", "position", "segment"], width: int | None = None
) -> Value:
    width = width or w.config.width
    return Value(Embed(w.matrix(entries, width), field), (), width, batch.rows)


def input_embeddings(batch: Batch, first: int, width: int, otherwise: Value | None = None) -> Value:
    """Columns of the embeddings supplied for some tokens, such as an image's.

    Other tokens get `otherwise`, or zeros.
    """
    require(first + width <= batch.layout.input_embedding_width, "the rows of its images are too narrow")
    return Value(InputEmbeddings(first), (otherwise,) if otherwise else (), width, batch.rows)


def embed(w: Weights, batch: Batch, width: int | None = None, scale: float = 1) -> Value:
    """Look up token embeddings.

    In the main table, which is the one given no `width`, image tokens take the encoder's embeddings instead, unscaled.
    In an MTP head, each token's embedding is merged with the hidden state from which the token was sampled.
    """
    if (nextn := batch.nextn) is None:
        x = _look_up(w, batch, w.config.vocabulary, "id", width) * scale
        return input_embeddings(batch, 0, x.width, x) if batch.layout.input_embedding_width and width is None else x
    x = _look_up(nextn.embed_tokens or w, batch, w.config.vocabulary, "id") * scale
    state = Value(GraphInput(), (), x.width, batch.rows)
    return linear(nextn.eh_proj, concat([rms_norm(nextn.enorm, x), rms_norm(nextn.hnorm, state)]), x.width)


def embed_positions(w: Weights, batch: Batch) -> Value:
    return _look_up(w, batch, w.config.context, "position")


def embed_segments(w: Weights, batch: Batch) -> Value:
    return _look_up(w, batch, w.config.metadata.integer("tokenizer.ggml.token_type_count", low=1), "segment")


def select_outputs(x: Value) -> Value:
    return Value(SelectOutputs(), (x,), x.width, RowKind.OUTPUTS)


def logits(w: Weights, x: Value) -> Value:
    """Project hidden states to logits. A file without `output.weight` has tied embeddings."""
    vocabulary = w.config.vocabulary
    if w.output:
        return linear(w.output, select_outputs(x), vocabulary)
    return matmul(w.token_embd, select_outputs(x), vocabulary)


def lm_head(w: Weights, x: Value, batch: Batch, adjust: Activation = lambda logits: logits) -> Value:
    """The final norm and the LM head, with `adjust` applied to the logits.

    If the file states a pooling type, the result is embeddings or scores instead.
    """
    if (nextn := batch.nextn) is not None:
        x = rms_norm(nextn.shared_head_norm or w.output_norm, x)
        batch.outcome.state = select_outputs(x)
        own = nextn.shared_head_head
        return adjust(linear(own, select_outputs(x), w.config.vocabulary) if own else logits(w, x))
    batch.outcome.state = x = rms_norm(w.output_norm, x)
    if pooling(w.config) == "none":
        return adjust(logits(w, x))
    w.output.discard()
    return encoder_head(w, x, batch)


def encoder_head(w: Weights, x: Value, batch: Batch) -> Value:
    """The tokens' hidden states, which the caller pools, or their scores if the file has a classifier."""
    x = select_outputs(x)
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
    yes, no = scores.split(1, 1)  # the LM's logits for two words; the score is the probability of "yes"
    return sigmoid(yes - no)
