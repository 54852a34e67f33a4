"""What passes between a model and a draft that was trained for it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from puna.graph.ops import GraphInput
from puna.graph.value import Value, require
from puna.nn.attention import CachedKeys
from puna.nn.batch import Batch
from puna.nn.config import Config
from puna.nn.embeddings_and_heads import logits, select_outputs
from puna.nn.functions import Activation, concat, identity
from puna.nn.layers import linear
from puna.nn.weights import Weights

_IMPOSSIBLE = -1e30  # the logit of a token that is not in a draft's vocabulary


@dataclass(frozen=True)
class DraftTarget:
    """The traced model that a draft is for."""

    weights: Weights
    between: list[Value]  # the input of each layer, and then the output of the last
    final: Value  # after the last norm
    shared_keys: dict[bool, CachedKeys]  # what late layers read in place of their own, by whether they slide

    def layer_inputs(self, c: Config, default: list[int] | None = None) -> Value:
        """The inputs of the layers that the draft names, concatenated."""
        key = c.key("target_layers")
        layers = default if default and key not in c.metadata else c.metadata.integers(key, low=0).tolist()
        require(0 < len(layers) <= len(self.between) + 2, f"the draft reads {len(layers)} layers")
        require(
            min(layers) >= 0 and max(layers) < len(self.between),
            f"the draft reads the layers {layers}, but the model has {len(self.between) - 1}",
        )
        return concat([self.between[layer] for layer in layers])


class DraftBlock(NamedTuple):
    """For a draft that fills in a block of masks at once, after one known token."""

    size: int  # with that token
    mask: int  # the id of the mask token


@dataclass(frozen=True)
class DraftOutputs:
    features: Value  # in the model's graph: what the draft is given for each of the model's tokens
    logits: Value
    state: Value | None = None  # stands in for the features of a token that the draft has guessed
    shares_cache: bool = False  # it reads the model's KV cache, and has none of its own
    block: DraftBlock | None = None
    context_writes: list[Value] = field(default_factory=list)  # put the features into a block draft's KV cache


def input_state(batch: Batch, width: int) -> Value:
    """The features or state that each of a draft's tokens comes with."""
    batch.layout.state_width = width
    return Value(GraphInput(), (), width, batch.rows)


def draft_logits(w: Weights, x: Value, target: DraftTarget, adjust: Activation = identity) -> Value:
    """From the draft's own LM head, or else the model's.

    `d2t` lists the model's ids of a smaller vocabulary. Its logits are spread over the model's, so that a token gets
    the same random number in both.
    """
    if "d2t" not in w:
        return adjust(logits(w if w.output else target.weights, x))
    vocabulary = w.config.vocabulary
    size = w.output.height
    ids = w.array(size, name="d2t")
    require(((ids >= 0) & (ids < vocabulary)).all(), "the draft has tokens that the model lacks")
    columns = np.full(vocabulary, size)
    columns[ids.astype(int)] = np.arange(size)
    own = adjust(linear(w.output, select_outputs(x), size))
    return concat([own, own.columns([0]) + _IMPOSSIBLE]).columns(columns)
