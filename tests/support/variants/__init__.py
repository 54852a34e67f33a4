"""The tiny models. Each module here has a dict `VARIANTS`, whose entries join all tests of families."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Literal

from support import vocabularies


@dataclass(frozen=True)
class Variant:
    model_class: str
    vocabulary: Callable
    config: dict
    output: str = "logits"  # Or "states" (a row a token), a pooling mode of sentence-transformers, or "scores".
    wide: dict = field(default_factory=dict)  # Settings that make every matrix a multiple of 256 wide.
    long: dict = field(default_factory=dict)  # Settings for a long context, with heads that every kv_type takes.
    # For a class that transformers lacks: from the config, the shape of each tensor. Its oracle is llama.cpp.
    shapes: Callable[[dict], dict] | None = None
    adjust: Callable | None = None  # Given each parameter's name and random values, returns values that suit it.
    idle: str = "$^"  # A pattern for the GGUF tensors that have too little effect for a test to notice.
    architecture: str = ""  # The GGUF architecture, if its settings choose another than its class is registered under.

    # `but` does not carry these over.
    oracle: Literal["both", "transformers", "llama.cpp"] = "both"
    departure: str = ""  # How an oracle that is left out departs from the other.
    real: str = ""  # The published model of this kind that tests/models/test_real.py runs.
    # "family" adds the tests that each family takes once, and "engine" those that each kind of state takes once.
    tests: Literal["results", "family", "engine"] = "results"

    def but(self, **changes):
        """A copy with other fields or, for any other name, other settings."""
        own = {f.name: changes.pop(f.name) for f in fields(self) if f.name in changes}
        kept = {key: value for key, value in vars(self).items() if key not in ("oracle", "departure", "real", "tests")}
        return Variant(**kept | {"config": self.config | changes} | own)


LONG = 2048
LLAMA = Variant(
    "LlamaForCausalLM",
    vocabularies.byte_level,
    {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "rms_norm_eps": 1e-5,
    },
    wide={"hidden_size": 256, "intermediate_size": 512},
    long={"max_position_embeddings": LONG, "num_attention_heads": 2, "num_key_value_heads": 1},
)
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = dict(YARN, rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0)


def discover(package=__name__, path=__path__):
    modules = [importlib.import_module(f"{package}.{module.name}") for module in pkgutil.iter_modules(path)]
    entries = [entry for module in modules for entry in module.VARIANTS.items()]
    assert len(dict(entries)) == len(entries), "two variants have one name"
    return dict(entries)
