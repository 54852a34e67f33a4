"""The symbolic batch: the tokens of any step, and the state that the model declares for them."""

from dataclasses import dataclass, field, replace
from enum import Enum

from puna.graph.layout import Holds, Layout
from puna.graph.value import RowKind, Value
from puna.nn.config import Config
from puna.nn.weights import Weights

POOLINGS = ("none", "mean", "cls", "last", "rank")  # as GGUF numbers them


class Task(Enum):
    GENERATE = "generates text"
    EMBED = "embeds text"
    RERANK = "ranks or classifies text"


def pooling(config: Config) -> str:
    return POOLINGS[config.count("pooling_type", 0, low=0, high=len(POOLINGS) - 1)]


@dataclass(frozen=True)
class Diffusion:
    """How a model that fills in masks is used."""

    mask: int  # the token
    shift: int  # how many places before a mask its logits are
    block_length: int | None  # by default; None is the whole reply
    timed: bool  # whether each step fills a share of the open places, rather than an even number


@dataclass(frozen=True)
class Framing:
    """The prompt that a model was trained to embed a `{text}` in, or to rank a `{query}` and a `{document}`."""

    prompt: str
    instruction: str | None = None  # the usual one, if the prompt has an `{instruction}`


@dataclass
class Outcome:
    """What the model's result is, which its head decides."""

    task: Task = Task.GENERATE
    pooling: str = "none"  # how a text's row comes from those of its tokens
    diffusion: Diffusion | None = None
    framing: Framing | None = None
    state: Value | None = None  # what a decoder's logits are made from
    without_images: dict[Value, Value] = field(default_factory=dict)  # earlier values that some then equal


@dataclass(frozen=True)
class Batch:
    layout: Layout
    outcome: Outcome
    causal: bool
    holds: Holds  # whether keys outlive the step
    rows: RowKind = RowKind.TOKENS
    nextn: Weights | None = None  # while a drafting head is traced, the parts that it has besides a layer

    def bidirectional(self) -> "Batch":
        """The same tokens, each of which sees its whole text."""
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
