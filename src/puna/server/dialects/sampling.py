"""The fields of each API that stand for puna's options. They are made from the table of options."""

import math
from collections.abc import Callable
from typing import Annotated, Any, cast

import msgspec

from puna.errors import RequestError, UnsupportedError
from puna.options.generation import MAX_TOP, GenerateKeywords, SamplingKeywords
from puna.options.table import Api, by_alias, renamed, rows
from puna.server.dialects.common import stated
from puna.server.fields import EMPTY, Count, F, Fields
from puna.server.messages import SLOTS, Json

TopCount = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOP)]

# llama.cpp's samplers, in the one order that puna applies.
SAMPLERS = list(dict.fromkeys(option.sampler for option in rows(SamplingKeywords).values() if option.sampler))
# llama.cpp's sampler for code keeps only tokens of a high probability. This is the nearest that puna has.
_INFILL = {"min_p": 0.5}
_RANDOM_SEED = 2**32 - 1  # llama.cpp's -1, without its sign


def with_options(*apis: Api) -> Callable[[type[F]], type[F]]:
    """A decorator that gives a struct a field for each option that these APIs have. The model checks their ranges.

    The struct declares a field itself where its API allows other values. Of two aliases, the later API's wins.
    """
    aliases = {alias: option for api in apis for alias, option in by_alias(GenerateKeywords, api).items()}

    def decorate(struct: type[F]) -> type[F]:
        missing = [alias for alias in aliases if alias not in struct.__struct_fields__]
        fields = [(alias, aliases[alias].plain_type | None, None) for alias in missing]
        made = msgspec.defstruct(struct.__name__, fields, bases=(struct,), namespace={"apis": apis}, kw_only=True)
        return cast(type[F], made)

    return decorate


def stated_options(request: Any) -> Json:
    """The options that a struct made by `with_options` states, under puna's names."""
    values = msgspec.structs.asdict(request)
    return _normalized({name: x for api in request.apis for name, x in renamed(GenerateKeywords, api, values).items()})


def _normalized(options: Json) -> Json:
    """Takes the spellings that several APIs share: a lone or empty stop, and a negative number for no limit."""
    if (stop := options.get("stop")) is not None:
        options["stop"] = list(filter(None, [stop] if isinstance(stop, str) else stop))
    if options.get("seed") == _RANDOM_SEED:
        options["seed"] = -1
    if options.get("max_tokens", 0) < 0:
        del options["max_tokens"]
    return options


class Lora(Fields):
    id: Count
    scale: float = 0


@with_options("openai", "llama-server")
class LlamaSampling(Fields):
    """llama-server takes these on its own routes and on OpenAI's."""

    model: str = ""
    stream: bool = False
    max_tokens: Annotated[int, msgspec.Meta(ge=-1)] | None = None
    n_predict: Annotated[int, msgspec.Meta(ge=-2)] | None = None
    stop: str | list[str] | None = None
    n_probs: TopCount = 0
    post_sampling_probs: bool = False
    t_max_predict_ms: float = 0
    cache_salt: str = ""
    logit_bias: dict[str, float | bool] | list[tuple[int | str, float | bool]] = []
    samplers: list[str] | None = None
    grammar: str = ""
    json_schema: Json | None = None
    lora: list[Lora] = []
    id_slot: Annotated[int, msgspec.Meta(ge=-1, lt=SLOTS)] = -1

    refused = {"dynatemp_range": (*EMPTY, 0), "min_keep": (*EMPTY, 0, 1)}
    hints = {"sse_ping_interval": (0, -1), "timings_per_token": EMPTY, "return_progress": EMPTY}

    @property
    def slot(self) -> int | None:
        return None if self.id_slot < 0 else self.id_slot

    def options(self) -> Json:
        if self.post_sampling_probs and self.n_probs:
            raise UnsupportedError("puna gives probabilities only before sampling; leave post_sampling_probs out")
        translated = {
            "logprobs": self.n_probs or None,
            "line_deadline": self.t_max_predict_ms / 1000 if self.t_max_predict_ms > 0 else None,
            "logit_bias": self._biases() or None,
            "grammar": self.grammar or None,
            "lora": msgspec.to_builtins(self.lora) or None,
        }
        return stated(**stated_options(self) | translated) | self._chosen_samplers()

    def _biases(self) -> list[tuple[int | str, float]]:
        """Pairs of a token's id, or a text, and an amount. False is a ban."""
        pairs = self.logit_bias
        if isinstance(pairs, dict):
            pairs = [
                (int(key) if key.removeprefix("-").isdecimal() and len(key) < 19 else key, pairs[key]) for key in pairs
            ]
        if any(bias is True for _, bias in pairs):
            raise RequestError("logit_bias cannot be true; give a number, or false to ban the token")
        return [(key, -math.inf if bias is False else bias) for key, bias in pairs]

    def _chosen_samplers(self) -> Json:
        if self.samplers is None:
            return {}
        listed = self.samplers[:-1] if self.samplers[-1:] == ["infill"] else self.samplers
        if listed != [name for name in SAMPLERS if name in listed]:
            raise UnsupportedError(f"samplers can only be some of {', '.join(SAMPLERS)}, infill, in that order")
        off = {name: row.neutral for name, row in rows(SamplingKeywords).items() if row.sampler not in ("", *listed)}
        return off if listed == self.samplers else off | _INFILL
