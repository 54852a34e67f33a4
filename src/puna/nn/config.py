"""A model's hyperparameters from its GGUF metadata, each checked as it is read."""

from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from puna.gguf import Metadata
from puna.graph.value import require

Default = TypeVar("Default")

MOST = 1 << 24  # the limit of any integer setting
_LARGEST = 1e15  # the limit of a real setting, so that the product or ratio of two fits in float32


@dataclass(frozen=True)
class Config:
    """Keys are given without the architecture's prefix. In a layer's config, a list gives that layer's entry."""

    metadata: Metadata
    architecture: str
    layer: int = 0
    loaded_context: int | None = None  # the context length asked for at load, if any

    def key(self, name: str) -> str:
        return f"{self.architecture}.{name}"

    def assuming(self, defaults: dict[str, Any]) -> "Config":
        """A copy with defaults for the keys that the file leaves out."""
        assumed = {self.key(name): value for name, value in defaults.items()}
        return replace(self, metadata=Metadata({**assumed, **self.metadata}))

    def overriding(self, values: dict[str, Any]) -> "Config":
        """A copy with these keys replaced, because files state them wrongly or for another part of the model."""
        own = {self.key(name): value for name, value in values.items()}
        return replace(self, metadata=Metadata({**self.metadata, **own}))

    def count(self, name: str, default: int | None = None, *, low: int = 1, high: int = MOST) -> int:
        key = self.key(name)
        if isinstance(self.metadata.get(key), np.ndarray):
            entries = self.metadata.integers(key, low=0, high=high)
            require(self.layer < len(entries) and entries[self.layer] >= low, f"{key} has no use in layer {self.layer}")
            return int(entries[self.layer])
        if default is None:
            return self.metadata.integer(key, low=low, high=high)
        return self.metadata.integer(key, default, low=low, high=high)

    def positive(self, name: str, default: Default) -> float | Default:
        """A positive real setting. As in llama.cpp, zero means that it is not set."""
        key = self.key(name)
        return self.metadata.number(key, low=1 / _LARGEST, high=_LARGEST) if self.metadata.number(key, 0) else default

    def flag(self, name: str, default: bool) -> bool:
        return self.metadata.flag(self.key(name), default)

    @property
    def vocabulary(self) -> int:
        return len(self.metadata.texts("tokenizer.ggml.tokens"))

    @property
    def context(self) -> int:
        return self.count("context_length")

    @property
    def original_context(self) -> int:
        """The context length before RoPE scaling."""
        return self.count("rope.scaling.original_context_length", 0, low=0) or self.context

    @property
    def stretched(self) -> bool:
        """Whether the model is loaded with more than its original context."""
        return (self.loaded_context or self.context) > self.original_context

    @property
    def width(self) -> int:
        return self.count("embedding_length")

    @property
    def blocks(self) -> int:
        """The number of layers and MTP heads. Unlike other counts, it cannot differ from layer to layer."""
        return self.metadata.integer(self.key("block_count"), low=1, high=MOST)

    @property
    def depth(self) -> int:
        """The number of layers, not counting multi-token prediction (MTP) heads."""
        return self.blocks - self.count("nextn_predict_layers", 0, low=0, high=self.blocks - 1)

    @property
    def ffn_width(self) -> int:
        return self.count("feed_forward_length")

    @property
    def heads(self) -> int:
        return self.count("attention.head_count")

    @property
    def kv_heads(self) -> int:
        return self.count("attention.head_count_kv", self.heads, low=0)

    @property
    def key_width(self) -> int:
        return self.count("attention.key_length", self.width // self.heads)

    @property
    def value_width(self) -> int:
        return self.count("attention.value_length", self.width // self.heads)

    @property
    def experts(self) -> int:
        return self.count("expert_count", 0, low=0)

    def is_sliding(self, period: int = 0) -> bool:
        """Whether this layer uses sliding-window attention.

        The file may list those that do. Otherwise all do but every `period`th.
        """
        name = "attention.sliding_window_pattern"
        stated = self.count(name, period, low=0)
        if isinstance(self.metadata.get(self.key(name)), np.ndarray):
            return bool(stated and self.window)
        return bool(self.window and (not stated or (self.layer + 1) % stated))

    @property
    def window(self) -> int:
        return self.count("attention.sliding_window", 0, low=0)

    def sliding_window(self, period: int = 0) -> int | None:
        """This layer's sliding window, or None if it has none or the whole context fits in it."""
        return self.window if self.is_sliding(period) and self.window < self.context else None

    def epsilon(self, name: str) -> float:
        return self.metadata.number(self.key(f"attention.{name}"), low=0, high=1)
