"""The sampling fields of Ollama and llama-server, as puna's options."""

import math
from typing import Annotated

import msgspec

from puna.errors import RequestError, UnsupportedError
from puna.server.dialects.common import stated
from puna.server.fields import EMPTY, Count, Fields, Positive
from puna.server.messages import SLOTS, Json

TopCount = Annotated[int, msgspec.Meta(ge=0, le=128)]

# llama.cpp's samplers in the one order that puna applies, each with the options that turn it off.
SAMPLERS: dict[str, Json] = {
    "penalties": {"repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
    "dry": {"dry_multiplier": 0},
    "top_n_sigma": {"top_n_sigma": 0},
    "top_k": {"top_k": 0},
    "typ_p": {"typical_p": 1},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "xtc": {"xtc_probability": 0},
    "temperature": {"temperature": 1},
}
# llama.cpp's sampler for code keeps only tokens of a high probability. This is the nearest that puna has.
_INFILL = {"min_p": 0.5}
_RANDOM_SEED = 2**32 - 1  # llama.cpp's -1, without its sign


class Sampling(Fields):
    """The fields that have the names of puna's options, which check their ranges."""

    seed: int | None = None
    stop: str | list[str] | None = None
    temperature: float | None = None
    top_k: Annotated[int, msgspec.Meta(ge=-1)] | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    mirostat: int | None = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None

    def sampling(self) -> Json:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        named = {name: getattr(self, name) for name in Sampling.__struct_fields__}
        named["seed"] = -1 if self.seed == _RANDOM_SEED else self.seed
        named["top_k"] = self.top_k and max(self.top_k, 0)
        named["stop"] = stops and [stop for stop in stops if stop]
        return stated(**named)


class Lora(Fields):
    id: Count
    scale: float = 0


class LlamaSampling(Sampling):
    """llama-server takes these on its own routes and on OpenAI's."""

    model: str = ""
    stream: bool = False
    max_tokens: Annotated[int, msgspec.Meta(ge=-1)] | None = None
    n_predict: Annotated[int, msgspec.Meta(ge=-2)] | None = None
    n: Positive | None = None
    n_cmpl: Positive | None = None
    n_probs: TopCount = 0
    post_sampling_probs: bool = False
    n_indent: Count = 0
    t_max_predict_ms: float = 0
    ignore_eos: bool | None = None
    cache_prompt: bool | None = None
    cache: bool | None = None  # puna's own
    cache_salt: str = ""
    logit_bias: dict[str, float | bool] | list[tuple[int | str, float | bool]] = []
    top_n_sigma: Annotated[float, msgspec.Meta(ge=-1)] | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: Count | None = None
    dry_penalty_last_n: int | None = None
    dry_sequence_breakers: list[str] | None = None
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
        limit = self.max_tokens if self.n_predict is None else self.n_predict
        more = stated(
            max_tokens=None if limit is None or limit < 0 else limit,
            n=self.n_cmpl or self.n,
            logprobs=self.n_probs or None,
            min_indent=self.n_indent or None,
            line_deadline=self.t_max_predict_ms / 1000 if self.t_max_predict_ms > 0 else None,
            ignore_eos=self.ignore_eos,
            reuse=self.cache_prompt,
            cache=self.cache,
            logit_bias=self._biases() or None,
            top_n_sigma=self.top_n_sigma and max(self.top_n_sigma, 0),
            xtc_probability=self.xtc_probability,
            xtc_threshold=self.xtc_threshold,
            dry_multiplier=self.dry_multiplier,
            dry_base=self.dry_base,
            dry_allowed_length=self.dry_allowed_length,
            dry_last_n=self.dry_penalty_last_n,
            dry_breakers=self.dry_sequence_breakers,
            grammar=self.grammar or None,
            schema=self.json_schema,
            lora=msgspec.to_builtins(self.lora) or None,
        )
        return self.sampling() | more | self._chosen_samplers()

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
        off = {option: value for name in SAMPLERS.keys() - listed for option, value in SAMPLERS[name].items()}
        return off if listed == self.samplers else off | _INFILL
