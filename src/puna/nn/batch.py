"""The symbolic batch: the tokens of any step, and the state that the model declares for them."""

from dataclasses import dataclass, field, replace
from enum import Enum
from typing import TYPE_CHECKING

from puna.graph.layout import Holds, Layout
from puna.graph.value import RowKind, Value
from puna.nn.config import Config
from puna.nn.weights import Weights

if TYPE_CHECKING:
    from puna.nn.attention import CachedKeys

POOLINGS = ("none", "mean", "cls", "last", "rank")  # as GGUF numbers them


class Task(Enum):
    GENERATE = "generates text"
    EMBED = "embeds text"
    RERANK = "ranks or classifies text"


def pooling(config: Config) -> str:
    return POOLINGS[config.count("pooling_type", 0, low=0, high=len(POOLINGS) - 1)]


@dataclass(frozen=True)
class Diffusion:
    """The settings of a masked diffusion model."""

    mask: int  # the id of the mask token
    shift: int  # how many positions before a mask its logits are
    block_length: int | None  # the default; None means the whole reply
    timed: bool  # whether each step unmasks a fraction of the remaining masks, rather than a fixed number


@dataclass(frozen=True)
class Framing:
    """The prompt that a model was trained to embed a `{text}` in, or to rank a `{query}` and a `{document}`."""

    prompt: str
    instruction: str | None = None  # the default, if the prompt has an `{instruction}`


@dataclass
class Outcome:
    """What the forward function declares about the model's output, mostly through its head."""

    task: Task = Task.GENERATE
    pooling: str = "none"  # how a text's embedding is pooled from those of its tokens
    diffusion: Diffusion | None = None
    framing: Framing | None = None
    state: Value | None = None  # the final hidden state, which is the LM head's input
    shared_keys: dict[bool, "CachedKeys"] = field(default_factory=dict)  # see `DraftTarget`
    # For each value that images change, the earlier value that it equals in a step without images.
    without_images: dict[Value, Value] = field(default_factory=dict)


@dataclass(frozen=True)
class Batch:
    layout: Layout
    outcome: Outcome
    causal: bool
    holds: Holds  # whether keys stay in the KV cache after the step
    rows: RowKind = RowKind.TOKENS
    nextn: Weights | None = None  # while an MTP head is traced, its weights other than the layer's

    def bidirectional(self) -> "Batch":
        """The same tokens, with bidirectional attention and no lasting KV cache."""
        return replace(self, causal=False, holds="step")

    def source(self) -> "Batch":
        """The tokens that the encoder of an encoder-decoder model reads."""
        return replace(self.bidirectional(), rows=RowKind.SOURCE)


def denoising(
    c: Config, batch: Batch, *, shifted: bool = False, block_length: int | None = None, timed: bool = False
) -> Batch:
    """Declare a diffusion model, and give the batch for its layers."""
    mask = c.metadata.integer("tokenizer.ggml.mask_token_id", low=0, high=c.vocabulary - 1)
    batch.outcome.diffusion = Diffusion(mask, c.metadata.flag("diffusion.shift_logits", shifted), block_length, timed)
    return batch.bidirectional()
