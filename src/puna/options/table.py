"""What a row of a table of options holds, and how structs and docstrings are made from the rows."""

import json
import textwrap
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache, partial
from numbers import Real
from types import GenericAlias, NoneType
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import msgspec

F = TypeVar("F", bound=Callable[..., Any])

# The other programs and formats that have names for options. "openai" is Chat Completions and Completions, "ollama"
# includes Modelfiles, and "gguf" is the keys under general.sampling.
Api = Literal["openai", "responses", "anthropic", "ollama", "llama-server", "llama-cpp-python", "gguf"]


@dataclass(frozen=True)
class Option:
    """One row. It is written as `name: Annotated[TYPE | None, Option(...)]`, where None asks for the default."""

    help: str
    _: KW_ONLY
    default: Any = None
    unset: str = ""  # What a default of None means, in words.
    neutral: float | None = None  # The value that switches a sampler off.
    negative_is_neutral: bool = False  # Other programs write -1 for `neutral`.
    sampler: str = ""  # llama.cpp's name for the sampler that `neutral` switches off.
    # A penalty reads the earlier tokens. A truncation drops candidates, and Mirostat takes its place.
    effect: Literal["penalty", "truncation"] | None = None
    only_for: Literal["autoregressive", "diffusion"] | None = None  # Other models refuse it.
    apis: str = ""  # Each API that has it, as "API" under the same name or as "API=ALIAS".
    opaque: bool = False  # It holds objects that msgspec cannot check, so the code that uses it does.
    # `rows` fills these in from the annotation.
    name: str = ""
    type: Any = Any

    @property
    def aliases(self) -> dict[str, str]:
        return {api: alias or self.name for api, _, alias in (word.partition("=") for word in self.apis.split())}

    @property
    def plain_type(self) -> Any:
        return _without_limits(self.type)

    @property
    def shown_default(self) -> str:
        if self.default in (None, "", [], {}):
            return self.unset or "none"
        return repr(self.default) if isinstance(self.default, bool) else json.dumps(self.default)

    @property
    def help_with_choices(self) -> str:
        """For places that do not show its type."""
        choices = get_args(self.type) if get_origin(self.type) is Literal else ()
        return f"{self.help} One of {', '.join(map(json.dumps, choices))}." if choices else self.help

    def from_alias(self, value: Any) -> Any:
        """The option's value, given the one that another program's name for it has."""
        return self.neutral if self.negative_is_neutral and isinstance(value, Real) and value < 0 else value


@cache
def rows(table: type) -> dict[str, Option]:
    found = {}
    for name, annotation in table.__annotations__.items():
        optional, option = get_args(annotation)
        kind = Any if option.opaque else next(member for member in get_args(optional) if member is not NoneType)
        found[name] = replace(option, name=name, type=kind)
    return found


@cache
def by_alias(table: type, api: Api) -> dict[str, Option]:
    """The rows that an API has, by its names for them."""
    return {option.aliases[api]: option for option in rows(table).values() if api in option.aliases}


def renamed(table: type, api: Api, values: Mapping[str, Any]) -> dict[str, Any]:
    """The options that some of an API's values state. Its other values, and those that are None, are left out."""
    stated = ((option, values.get(alias)) for alias, option in by_alias(table, api).items())
    return {option.name: option.from_alias(value) for option, value in stated if value is not None}


def struct_of(table: type) -> Any:
    """A base class with a field for each row, which has that row's limits and default."""
    fields = [_field(option) for option in rows(table).values()]
    return msgspec.defstruct(table.__name__, fields, frozen=True, kw_only=True)


def _field(option: Option) -> tuple[str, Any, Any]:
    if option.default is None:
        return option.name, Any if option.opaque else option.type | None, None
    if isinstance(option.default, list | dict):
        return option.name, option.type, msgspec.field(default_factory=partial(copy, option.default))
    return option.name, option.type, option.default


def _without_limits(kind: Any) -> Any:
    origin = get_origin(kind)
    inner = get_args(kind)
    if origin is Annotated:
        return _without_limits(inner[0])
    if origin is Literal:
        return type(inner[0])
    if origin in (Sequence, Mapping):
        return GenericAlias(list if origin is Sequence else dict, tuple(map(_without_limits, inner)))
    return kind


def documents(table: type) -> Callable[[F], F]:
    """A decorator that adds each of a table's rows to a function's docstring."""

    def decorate(function: F) -> F:
        if function.__doc__:  # `python -OO` drops docstrings.
            summary, _, rest = function.__doc__.partition("\n")
            own = f"{summary}\n{textwrap.dedent(rest)}".strip()
            function.__doc__ = f"{own}\n\nKeywords (None asks for the default):\n{_described(table)}"
        return function

    return decorate


@cache
def _described(table: type) -> str:
    return "\n".join(
        f"    {row.name}: {row.help_with_choices} Default: {row.shown_default}." for row in rows(table).values()
    )
