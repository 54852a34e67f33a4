"""The symbolic batch: the tokens of any step, and the state that the model declares for them."""

from dataclasses import dataclass, replace
from enum import Enum

from puna.graph.layout import Holds, Layout
from puna.graph.value import Rows
from puna.nn.config import Config

_POOLINGS = ("none", "mean", "cls", "last", "rank")


class Task(Enum):
    GENERATE = "generates text"
    EMBED = "embeds text"
    RERANK = "ranks or classifies text"


def pooling(config: Config) -> str:
    return _POOLINGS[config.count("pooling_type", 0, low=0, high=len(_POOLINGS) - 1)]


@dataclass
class Outcome:
    """What the model's result is, which its head decides."""

    task: Task = Task.GENERATE
    pooling: str = "none"  # how a text's row comes from those of its tokens


@dataclass(frozen=True)
class Batch:
    layout: Layout
    outcome: Outcome
    causal: bool
    holds: Holds  # whether keys outlive the step
    rows: Rows = Rows.TOKENS

    def bidirectional(self) -> "Batch":
        """The same tokens, each of which sees its whole text."""
        return replace(self, causal=False, holds="step")

    def source(self) -> "Batch":
        """The tokens that the encoder of an encoder-decoder model reads."""
        return replace(self.bidirectional(), rows=Rows.SOURCE)
