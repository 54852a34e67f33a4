"""What a generation gives its caller. The engine makes these, and they reach the Python interface, a cluster's driver
and the server's dialects as they are. This module imports neither NumPy nor the engine.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from puna.tool_calls import ToolCallDelta


@dataclass(frozen=True)
class Logprob:
    """The model's own log-probability of a token, and of the likeliest ones in its place, best first."""

    token: int
    logprob: float
    top: dict[int, float]


@dataclass(frozen=True)
class Usage:
    """`cached_tokens` of the prompt came from the prefix cache, and `drafted_tokens` of the reply from speculation.

    `prompt_seconds` is the time until the first token, any wait included, and `completion_seconds` the time after it.
    """

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    drafted_tokens: int = 0
    prompt_seconds: float = field(default=0.0, compare=False)
    completion_seconds: float = field(default=0.0, compare=False)
    reasoning_tokens: int = 0  # those of the completion up to the end of its reasoning

    @property
    def uncached_tokens(self) -> int:
        """The tokens of the prompt that were prefilled."""
        return self.prompt_tokens - self.cached_tokens


FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Piece:
    """Some more of one choice. Its first piece has the prompt's tokens, and its last has all that says how it ended.

    The engine gives all that the model wrote as `text`. The API then moves the reasoning and the calls out of it.
    """

    text: str
    tokens: list[int]
    logprobs: list[Logprob]
    choice: int = 0
    finish_reason: FinishReason | None = None
    usage: Usage | None = None
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)
    parsed: Any = None
    stop_text: str | None = None
    prompt: list[int] = field(default_factory=list, repr=False)
    unenforced: tuple[str, ...] = ()  # the places in schemas that were loosened, in the first piece
