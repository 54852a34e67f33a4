"""The table of generation options. The defaults are llama.cpp's, and apply where the model states none.

To add a sampling option, give it a row in `SamplingKeywords`, and use it in the sampling kernel
(backends/shared/sampling.py) and in its NumPy reference (backends/reference/sampling.py).
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Annotated, Any, Literal, TypedDict

from msgspec import Meta, structs

from puna.errors import RequestError
from puna.options.table import Option, rows, struct_of
from puna.validation import MAX_INT32, Count, check_ids, checked, refuse_unknown

MAX_TOP = 128  # The most alternatives whose log-probabilities a token can report.

Length = Annotated[int, Meta(ge=1, le=MAX_INT32)]
Window = Annotated[int, Meta(ge=-1, le=MAX_INT32)]  # -1 is all tokens.
Fraction = Annotated[float, Meta(ge=0, le=1)]
Amount = Annotated[float, Meta(ge=0, le=1e6)]
Penalty = Annotated[float, Meta(ge=-1e6, le=1e6)]
Texts = Annotated[Sequence[Annotated[str, Meta(min_length=1, max_length=4096)]], Meta(max_length=256)]
Tool = Callable[..., Any] | Mapping[str, Any]


# fmt: off
class SamplingKeywords(TypedDict, total=False):
    """In the order in which they are applied. The sampling kernel gets each number and switch under its name."""

    repeat_penalty: Annotated[Annotated[float, Meta(ge=1e-6, le=1e6)] | None, Option(
        "Divides the positive logits of recent tokens, the prompt's too, and multiplies the negative.",
        default=1, neutral=1, sampler="penalties", effect="penalty",
        apis="ollama llama-server llama-cpp-python gguf=penalty_repeat",
    )]
    repeat_last_n: Annotated[Window | None, Option(
        "How many tokens are recent; -1 is all.",
        default=64, apis="ollama llama-server gguf=penalty_last_n",
    )]
    presence_penalty: Annotated[Penalty | None, Option(
        "Taken once from the logit of each token that is in the reply.",
        default=0, neutral=0, sampler="penalties", effect="penalty", apis="openai ollama llama-server llama-cpp-python",
    )]
    frequency_penalty: Annotated[Penalty | None, Option(
        "Taken from a token's logit for each time that it is in the reply.",
        default=0, neutral=0, sampler="penalties", effect="penalty", apis="openai ollama llama-server llama-cpp-python",
    )]
    windowed_penalties: Annotated[bool | None, Option(
        "Make `presence_penalty` and `frequency_penalty` count the recent tokens instead, as Ollama and llama.cpp do.",
        default=False,
    )]
    dry_multiplier: Annotated[Amount | None, Option(
        "DRY: a token that would extend a repetition loses `multiplier * base ** (length - allowed)`; 0 is off.",
        default=0, neutral=0, sampler="dry", effect="penalty", apis="llama-server",
    )]
    dry_base: Annotated[Annotated[float, Meta(ge=1, le=1e6)] | None, Option(
        "The growth of DRY's penalty with each further token.",
        default=1.75, apis="llama-server",
    )]
    dry_allowed_length: Annotated[Count | None, Option(
        "The length of a repetition at which DRY's penalty begins.",
        default=2, apis="llama-server",
    )]
    dry_last_n: Annotated[Window | None, Option(
        "How many tokens DRY looks back; -1 is all.",
        default=-1, apis="llama-server=dry_penalty_last_n",
    )]
    dry_breakers: Annotated[Texts | None, Option(
        "Texts that end a repetition for DRY.",
        default=["\n", ":", '"', "*"], apis="llama-server=dry_sequence_breakers",
    )]
    top_n_sigma: Annotated[Amount | None, Option(
        "Keep logits within this many standard deviations of the best; 0 is off.",
        default=0, neutral=0, negative_is_neutral=True, sampler="top_n_sigma", effect="truncation", apis="llama-server",
    )]
    top_k: Annotated[Count | None, Option(
        "Keep this many tokens; 0 is all.",
        default=40, neutral=0, negative_is_neutral=True, sampler="top_k", effect="truncation",
        apis="anthropic ollama llama-server llama-cpp-python gguf",
    )]
    typical_p: Annotated[Fraction | None, Option(
        "Keep the most typical tokens, up to this probability.",
        default=1, neutral=1, sampler="typ_p", effect="truncation", apis="ollama llama-server llama-cpp-python",
    )]
    top_p: Annotated[Fraction | None, Option(
        "Keep the likeliest tokens, up to this probability.",
        default=0.95, neutral=1, sampler="top_p", effect="truncation",
        apis="openai responses anthropic ollama llama-server llama-cpp-python gguf",
    )]
    min_p: Annotated[Fraction | None, Option(
        "Keep tokens at least this share as likely as the best.",
        default=0.05, neutral=0, sampler="min_p", effect="truncation", apis="ollama llama-server llama-cpp-python gguf",
    )]
    xtc_probability: Annotated[Fraction | None, Option(
        "XTC: with this chance, drop all but the least likely of the tokens above `xtc_threshold`.",
        default=0, neutral=0, sampler="xtc", effect="truncation", apis="llama-server gguf",
    )]
    xtc_threshold: Annotated[Fraction | None, Option(
        "The probability above which XTC drops tokens.",
        default=0.1, apis="llama-server gguf",
    )]
    temperature: Annotated[Amount | None, Option(
        "Higher is more random; 0 picks the best token after bias and penalties.",
        default=0.8, neutral=1, sampler="temperature",
        apis="openai responses anthropic ollama llama-server llama-cpp-python gguf=temp",
    )]
    mirostat: Annotated[Literal[0, 1, 2] | None, Option(
        "The version of Mirostat, which replaces the options that keep or drop tokens; 0 is off.",
        default=0, neutral=0, only_for="autoregressive", apis="ollama llama-server llama-cpp-python=mirostat_mode gguf",
    )]
    mirostat_tau: Annotated[Amount | None, Option(
        "Mirostat's target surprise.",
        default=5, apis="ollama llama-server llama-cpp-python gguf",
    )]
    mirostat_eta: Annotated[Amount | None, Option(
        "Mirostat's learning rate.",
        default=0.1, apis="ollama llama-server llama-cpp-python gguf",
    )]


class ReplyKeywords(TypedDict, total=False):
    """Where a reply ends, what it reports, and how it uses the prefix cache."""

    max_tokens: Annotated[Count | None, Option(
        "The most tokens in the reply.",
        unset="until the context is full",
        apis="openai responses=max_output_tokens anthropic ollama=num_predict llama-server=n_predict",
    )]
    max_context: Annotated[Length | None, Option(
        "A smaller context for this reply.",
        unset="the model's context",
    )]
    stop: Annotated[Texts | None, Option(
        "One or more texts before which the reply ends.",
        default=[], apis="openai anthropic=stop_sequences ollama llama-server llama-cpp-python",
    )]
    min_indent: Annotated[Count | None, Option(
        "End the reply before a new line that begins with fewer spaces or tabs.",
        default=0, only_for="autoregressive", apis="llama-server=n_indent",
    )]
    line_deadline: Annotated[Amount | None, Option(
        "End the reply at the first line break this many seconds after its first token.",
        only_for="autoregressive",
    )]
    ignore_eos: Annotated[bool | None, Option(
        "Never pick an end token.",
        default=False, apis="llama-server",
    )]
    n: Annotated[Annotated[int, Meta(ge=1, le=128)] | None, Option(
        "How many choices to write. They share the prompt.",
        default=1, apis="openai llama-server=n_cmpl",
    )]
    seed: Annotated[int | None, Option(
        "The same seed gives the same reply. It is any whole number, and -1 is a random one.",
        unset="random", apis="openai ollama llama-server llama-cpp-python",
    )]
    logprobs: Annotated[Annotated[int, Meta(ge=0, le=MAX_TOP)] | None, Option(
        "Report each token's log-probability, and this many alternatives, before any option changes them.",
        apis="llama-server=n_probs",
    )]
    logit_bias: Annotated[Mapping[int, Annotated[float, Meta(le=1e6)]] | None, Option(
        "Token ids, each with an amount to add to its logit. Minus infinity bans the token.",
        default={}, apis="openai llama-server llama-cpp-python",
    )]
    cache: Annotated[bool | None, Option(
        "Share state with earlier and later calls, and among the choices.",
        default=True, apis="llama-server",  # This field is puna's addition to that API.
    )]
    reuse: Annotated[bool | None, Option(
        "Skip the prefill of a cached prefix. Even without this, the prompt is cached for later calls.",
        default=True, apis="llama-server=cache_prompt",
    )]
    steps: Annotated[Length | None, Option(
        "A diffusion model's steps. Fewer are faster and worse.",
        unset="one for each token", only_for="diffusion",
    )]
    block_length: Annotated[Length | None, Option(
        "The tokens that a diffusion model fills at a time, from left to right.",
        unset="the model's", only_for="diffusion",
    )]


class ConstraintKeywords(TypedDict, total=False):
    """Structured output."""

    schema: Annotated[Any, Option(
        'A JSON schema for the answer, or "json" for any object. In Python, also a class that pydantic knows.',
        opaque=True, only_for="autoregressive", apis="llama-server=json_schema",
    )]
    strict: Annotated[bool | None, Option(
        "Refuse the keywords of `schema` that cannot be enforced, instead of leaving them out.",
        default=True,
    )]
    regex: Annotated[str | None, Option(
        "A regular expression for the whole answer.",
        only_for="autoregressive",
    )]
    grammar: Annotated[str | None, Option(
        "A GBNF grammar for the answer.",
        only_for="autoregressive", apis="llama-server",
    )]


class InfillKeywords(TypedDict, total=False):
    """Fill-in-the-middle (FIM), for code models."""

    suffix: Annotated[str | None, Option(
        "Fill in the text between the prompt and this, with no chat template.",
        only_for="autoregressive",
    )]
    middle: Annotated[str | None, Option(
        "With `suffix`, how the text to fill in begins.",
    )]
    files: Annotated[Sequence[tuple[str, str]] | None, Option(
        "With `suffix`, pairs of a name and a text from the rest of the project.",
    )]


class ImageKeywords(TypedDict, total=False):
    images: Annotated[Any, Option(
        "One or more images for the prompt, or for the last user message.",
        opaque=True,
    )]


class TemplateKeywords(ImageKeywords, total=False):
    """What the chat template and the parser of replies take."""

    tools: Annotated[Sequence[Tool] | None, Option(
        "Tools in OpenAI's form, or in Python typed functions. Calls are reported, and never run.",
        opaque=True, only_for="autoregressive",
    )]
    tool_choice: Annotated[str | Tool | None, Option(
        '"auto", "none", "required", or one tool or its name.',
        opaque=True, unset='"auto"',
    )]
    parallel_tool_calls: Annotated[bool | None, Option(
        "Allow several calls in a reply, where the template can write them.",
        default=True,
    )]
    reasoning: Annotated[bool | None, Option(
        "Whether the model reasons before it answers.",
        unset="if it can",
    )]
    reasoning_budget: Annotated[Annotated[int, Meta(ge=0)] | None, Option(
        "After this many tokens, the reasoning is closed for the model.",
        only_for="autoregressive",
    )]
    reasoning_message: Annotated[Annotated[str, Meta(max_length=4096)] | None, Option(
        "Written at the end of reasoning that has spent its budget.",
        default="",
    )]
    template_variables: Annotated[Mapping[str, Any] | None, Option(
        "More variables for the chat template, by name.",
        opaque=True,
    )]


class SaltKeywords(TypedDict, total=False):
    cache_salt: Annotated[str | None, Option(
        "The call shares cached state only with those that have the same text here.",
    )]
# fmt: on


class EngineKeywords(ReplyKeywords, SamplingKeywords):
    """Those that go to the engine as they are. The others shape the prompt or become a grammar."""


class GenerateKeywords(EngineKeywords, SaltKeywords, ConstraintKeywords, InfillKeywords, ImageKeywords):
    """The keywords of `Model.generate` and `Model.stream`."""


class ChatKeywords(EngineKeywords, SaltKeywords, ConstraintKeywords, TemplateKeywords):
    """The keywords of `Model.chat`."""


class Options(struct_of(EngineKeywords), frozen=True):  # type: ignore[misc, call-arg]
    """The checked options of one generation, with the defaults filled in."""


@cache
def neutral_values(effect: str) -> dict[str, Any]:
    """The values that switch off every penalty, or every truncation."""
    return {name: option.neutral for name, option in rows(SamplingKeywords).items() if option.effect == effect}


def refuse_inapplicable(given: Mapping[str, Any], options: Options, *, diffusion: bool) -> None:
    """Refuse what is only for the other kind of model. A diffusion model has no earlier tokens to penalize."""
    values = {**given, **structs.asdict(options)}
    for name, option in (rows(GenerateKeywords) | rows(ChatKeywords)).items():
        kind = "autoregressive" if option.effect == "penalty" else option.only_for
        if kind != ("autoregressive" if diffusion else "diffusion"):
            continue
        if values.get(name) not in (None, [], (), option.default):
            reason = "is for diffusion models, but this one writes from left to right"
            if diffusion:
                reason = "needs a model that writes from left to right, but this is a diffusion model"
            raise RequestError(f"the option {name} {reason}; leave it out")


def parse_options(given: Mapping[str, Any], defaults: Mapping[str, Any], vocabulary: int) -> Options:
    """`defaults` are those that the model states. None asks for the default."""
    refuse_unknown(given, rows(EngineKeywords), "option")
    values = {**defaults, **{name: value for name, value in given.items() if value is not None}}
    if isinstance(values.get("seed"), int) and values["seed"] == -1:
        del values["seed"]
    if isinstance(values.get("stop"), str):
        values["stop"] = [values["stop"]]
    options = checked(values, Options, "option")
    check_ids(list(options.logit_bias), vocabulary, "logit_bias")
    return options
