"""A model's parameters, which have Ollama's names."""

import logging
from collections.abc import Mapping
from typing import Any

import msgspec

from puna.errors import RequestError
from puna.options.generation import EngineKeywords, Options
from puna.options.loading import LoadKeywords
from puna.options.table import by_alias, renamed
from puna.validation import checked

_OPTIONS = {alias: option.plain_type for alias, option in by_alias(EngineKeywords, "ollama").items()}
_SETTINGS = dict.fromkeys(by_alias(LoadKeywords, "ollama"), int)
# They tune Ollama's own engine, or did once. They are kept, so that a model can go back to it.
_INERT = {
    **dict.fromkeys(("num_keep", "num_batch", "main_gpu", "num_gqa"), int),
    **dict.fromkeys(("use_mmap", "use_mlock", "numa", "low_vram", "f16_kv", "penalize_newline"), bool),
    **dict.fromkeys(("logits_all", "vocab_only"), bool),
    "tfs_z": float,
}
_TYPES: dict[str, Any] = _OPTIONS | _SETTINGS | _INERT

log = logging.getLogger(__name__)


def typed(name: str, value: object) -> Any:
    """A parameter's value in its own type, which it may have been given as text."""
    if name not in _TYPES:
        raise RequestError(f"there is no parameter {name[:80]!r}; there are {', '.join(_OPTIONS | _SETTINGS)}")
    kind = _TYPES[name]
    try:
        if isinstance(value, str) and kind in (int, float):
            value = kind(value)  # unlike JSON's numbers, these may be written as .5 or +1
        return msgspec.convert([value] if isinstance(value, str) and name == "stop" else value, kind, strict=False)
    except ValueError as error:
        expected = {int: "a whole number", float: "a number such as 0.5", bool: "true or false"}.get(kind, "text")
        raise RequestError(f"the parameter {name} must be {expected}, not {str(value)[:80]!r}") from error


def checked_parameters(given: Mapping[str, Any]) -> dict[str, Any]:
    parameters = {name: typed(name, value) for name, value in given.items() if value is not None}
    checked(options(parameters), Options, "parameter")
    if inert := [name for name in parameters if name in _INERT or (name == "num_gpu" and parameters[name] > 0)]:
        log.warning("puna keeps these parameters but does not use them: %s", ", ".join(inert))
    return parameters


def options(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults of a generation that they state."""
    given = {name: typed(name, parameters[name]) for name in _OPTIONS if parameters.get(name) is not None}
    stated = renamed(EngineKeywords, "ollama", given)
    if stated.get("max_tokens", 1) <= 0:
        del stated["max_tokens"]
    if stated.get("presence_penalty") or stated.get("frequency_penalty"):
        stated["windowed_penalties"] = True  # they were chosen for Ollama's way of counting
    return stated


def settings(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `puna.load` that they state."""
    if unknown := [name[:80] for name in parameters if name not in _TYPES]:
        log.warning("the model states parameters that puna does not know: %s", ", ".join(unknown[:10]))
    given = {name: typed(name, parameters[name]) for name in _SETTINGS if parameters.get(name) is not None}
    counts = renamed(LoadKeywords, "ollama", given)
    speculation = {"speculate": counts.pop("speculate") > 0} if "speculate" in counts else {}
    device = {"device": "cpu"} if counts.pop("device", None) == 0 else {}
    return {name: count for name, count in counts.items() if count > 0} | speculation | device


def listed(parameters: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """A pair for each value, in the order of the names."""
    values = {name: value if isinstance(value, list) else [value] for name, value in sorted(parameters.items())}
    return [(name, value) for name, several in values.items() for value in several if value is not None]


def spelled(value: object) -> str:
    return msgspec.json.encode(int(value) if isinstance(value, float) and value.is_integer() else value).decode()
