"""The options of a generation: their names, limits and defaults."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import Meta

from puna.errors import ContextError, ModelFileError, RequestError
from puna.gguf import Metadata
from puna.graph.step import MAX_TOP

T = TypeVar("T")

_MOST = 2**31 - 1
Count = Annotated[int, Meta(ge=0, le=_MOST)]
Positive = Annotated[int, Meta(ge=1, le=_MOST)]
Span = Annotated[int, Meta(ge=-1, le=_MOST)]  # -1 is everything
Fraction = Annotated[float, Meta(ge=0, le=1)]
Amount = Annotated[float, Meta(ge=0, le=1e6)]
Penalty = Annotated[float, Meta(ge=-1e6, le=1e6)]
Texts = Annotated[list[Annotated[str, Meta(min_length=1, max_length=4096)]], Meta(max_length=256)]


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """docs/python.md describes each. These defaults are llama.cpp's, and apply where the model states none."""

    max_tokens: Count | None = None
    max_context: Annotated[int, Meta(ge=1, le=_MOST)] | None = None
    stop: Texts = msgspec.field(default_factory=list)
    min_indent: Count = 0
    line_deadline: Amount | None = None
    ignore_eos: bool = False
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    seed: int | None = None
    logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP)] | None = None
    logit_bias: dict[int, Annotated[float, Meta(le=1e6)]] = msgspec.field(default_factory=dict)
    cache: bool = True
    steps: Positive | None = None
    block_length: Positive | None = None
    reuse: bool = True

    temperature: Amount = 0.8
    top_k: Count = 40
    top_p: Fraction = 0.95
    min_p: Fraction = 0.05
    typical_p: Fraction = 1
    top_n_sigma: Amount = 0
    xtc_probability: Fraction = 0
    xtc_threshold: Fraction = 0.1
    mirostat: Literal[0, 1, 2] = 0
    mirostat_tau: Amount = 5
    mirostat_eta: Amount = 0.1

    repeat_penalty: Annotated[float, Meta(ge=1e-6, le=1e6)] = 1
    repeat_last_n: Span = 64
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    windowed_penalties: bool = False
    dry_multiplier: Amount = 0
    dry_base: Annotated[float, Meta(ge=1, le=1e6)] = 1.75
    dry_allowed_length: Count = 2
    dry_last_n: Span = -1
    dry_breakers: Texts = msgspec.field(default_factory=lambda: ["\n", ":", '"', "*"])


# The options that a model may state, and GGUF's names for them.
_STATED_AS = {"temperature": "temp", "repeat_penalty": "penalty_repeat", "repeat_last_n": "penalty_last_n"} | {
    name: name for name in Options.__struct_fields__ if name.startswith(("top_k", "top_p", "min_p", "xtc", "mirostat"))
}


def stated_defaults(metadata: Metadata) -> dict[str, Any]:
    keys = {name: f"general.sampling.{key}" for name, key in _STATED_AS.items()}
    stated = {name: metadata[key] for name, key in keys.items() if key in metadata}
    if "top_k" in stated:
        stated["top_k"] = max(0, metadata.integer(keys["top_k"]))  # some write -1 for no limit
    try:
        checked(stated, Options, "option")
    except RequestError as error:
        raise ModelFileError(f"the model's sampling defaults are damaged: {error}") from error
    return stated


def parse_options(given: Mapping[str, Any], defaults: Mapping[str, Any], vocabulary: int) -> Options:
    """None asks for the default."""
    refuse_unknown(given, Options.__struct_fields__, "option")
    values = {**defaults, **{name: value for name, value in given.items() if value is not None}}
    if isinstance(values.get("seed"), int) and values["seed"] == -1:  # a random one, as in llama.cpp and Ollama
        del values["seed"]
    if isinstance(values.get("stop"), str):
        values["stop"] = [values["stop"]]
    options = checked(values, Options, "option")
    check_ids(list(options.logit_bias), vocabulary, "logit_bias")
    return options


def refuse_unknown(given: Iterable[str], known: Collection[str], what: str) -> None:
    if unknown := [name for name in given if name not in known]:
        raise RequestError(f"there is no {what} {min(unknown)[:80]!r}; there are {', '.join(known)}")


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(value)
    raise TypeError(f"a {type(value).__name__} cannot be used here")


def checked(value: object, type: type[T], what: str) -> T:
    """An argument as a type that msgspec knows. NumPy's numbers and arrays are welcome."""
    try:
        return msgspec.convert(msgspec.to_builtins(value, enc_hook=_plain, builtin_types=[bytes]), type)
    except (msgspec.ValidationError, TypeError, UnicodeError, RecursionError) as error:
        raise RequestError(f"invalid {what}: {error}".replace("`$.", "`")) from error


def check_length(ids: list[int], context: int, what: str) -> None:
    if len(ids) > context:
        message = f"{what} has {len(ids)} tokens, but the context holds {context}; shorten it"
        raise ContextError(message, len(ids), context)


def check_ids(ids: list[int], vocabulary: int, what: str) -> None:
    if ids and not (min(ids) >= 0 and max(ids) < vocabulary):
        wrong = next(token for token in ids if not 0 <= token < vocabulary)
        raise RequestError(f"{what} has the token id {wrong}; this model's are 0 to {vocabulary - 1}")
