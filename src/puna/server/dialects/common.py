"""What several dialects share: llama.cpp's sampling fields, conversations, tools and timings."""

import math
import secrets
from typing import Annotated, Any

import msgspec

from puna.errors import RequestError, UnsupportedError
from puna.server.engines.messages import SLOTS, End, Json, Prompt, Token
from puna.server.fields import EMPTY, Count, Fields, Positive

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
TOOL_EXTRAS = {"defer_loading": EMPTY, "async": EMPTY, "allowed_callers": (["direct"],)}  # OpenAI's and Anthropic's
_RANDOM_SEEDS = (-1, 2**32 - 1)


def stated(**values: Any) -> Json:
    return {name: value for name, value in values.items() if value is not None}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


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
        named["seed"] = None if self.seed in _RANDOM_SEEDS else self.seed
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
    n_indent: Count = 0
    t_max_predict_ms: float = 0
    ignore_eos: bool | None = None
    cache_prompt: bool | None = None
    cache: bool | None = None  # puna's own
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

    refused = {
        "dynatemp_range": (0,),
        "min_keep": (0, 1),
        "sse_ping_interval": (0, -1),
        "post_sampling_probs": EMPTY,
        "timings_per_token": EMPTY,
        "return_progress": EMPTY,
    }

    @property
    def slot(self) -> int | None:
        return None if self.id_slot < 0 else self.id_slot

    def options(self) -> Json:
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


class Function(Fields):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    refused = TOOL_EXTRAS

    def definition(self) -> Json:
        return tool(self.name, self.description, self.parameters, self.strict)


def tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    """In every dialect, a schema may have keywords that cannot be enforced unless it is strict."""
    return stated(name=name, description=description, parameters=parameters, strict=bool(strict))


def tool_options(tools: list[Json], mode: str, allowed: list[str] | None, parallel: bool) -> Json:
    """`mode` is auto, none or required, and `allowed` names the tools that it applies to, if not all."""
    if unknown := set(allowed or ()) - {tool["name"] for tool in tools}:
        raise RequestError(f"tool_choice names {min(unknown)[:128]!r}, which is not among the tools")
    options = {"tools": tools, "tool_choice": mode, "parallel_tool_calls": parallel}
    if allowed and len(allowed) == 1 and mode == "required":  # the prompt, and so the cache, stays the same
        return options | {"tool_choice": {"name": allowed[0]}}
    return options if allowed is None else options | {"tools": [tool for tool in tools if tool["name"] in allowed]}


def tool_call(id_: str | None, name: str | None, arguments: str | Json) -> Json:
    return stated(id=id_, type="function", function={"name": name, "arguments": arguments})


def reasoning_options(effort: str | None) -> Json:
    """Templates that have levels of effort know three."""
    if effort in (None, "none"):
        return stated(reasoning=effort and False)
    level = {"minimal": "low", "xhigh": "high", "max": "high"}.get(effort, effort)
    return {"reasoning": True, "template_variables": {"reasoning_effort": level}}


def text_of(content: str | list[Any] | None) -> str:
    """Content that may be a list of parts, each with a `text`."""
    return "\n".join(part.text for part in content) if isinstance(content, list) else content or ""


def content_of(content: str | list[Any] | None) -> str | list[Json]:
    """The same, but a part with a `url` is an image."""
    if not isinstance(content, list) or not any(getattr(part, "url", None) for part in content):
        return text_of(content)
    return [
        {"type": "image", "image": url} if (url := getattr(part, "url", None)) else {"type": "text", "text": part.text}
        for part in content
    ]


def inline(url: str) -> str:
    """The server fetches nothing, and reads no file that a request names."""
    if url[:5].lower() != "data:":
        raise UnsupportedError("puna fetches no images; give each image_url inline, as a base64 data URL")
    return url


def data_url(base64: str) -> str:
    """Some clients send a whole data URL where bare base64 is due."""
    return base64 if base64[:5].lower() == "data:" else f"data:;base64,{base64}"


def prompts_of(given: str | list[Any]) -> list[Prompt]:
    """A list with a token id in it is one prompt, and any other list is several."""
    if isinstance(given, str):
        return [given]
    if given and not any(isinstance(item, int) for item in given):
        return given
    if any(isinstance(item, list) for item in given):
        raise RequestError("the prompt mixes token ids with lists; give one prompt or a list of them")
    return [given]


def logprob(token: Token) -> Json:
    """As OpenAI's chat, Ollama and llama-server all write one."""

    def spelled(token: Token) -> Json:
        return {"id": token.id, "token": token.text, "logprob": token.logprob, "bytes": list(token.data)}

    return spelled(token) | {"top_logprobs": [spelled(other) for other in token.top]}


def timings(end: End) -> Json:
    figures: Json = {"cache_n": end.cached_tokens}
    phases = {
        "prompt": (end.read_tokens, end.prompt_seconds),
        "predicted": (end.completion_tokens, end.completion_seconds),
    }
    for name, (count, seconds) in phases.items():
        figures[f"{name}_n"], figures[f"{name}_ms"] = count, 1000 * seconds
        figures[f"{name}_per_token_ms"], figures[f"{name}_per_second"] = 1000 * seconds / max(count, 1), count / seconds
    return figures | stated(draft_n_accepted=end.drafted_tokens or None)
