"""The table of cases: what each measures, on which model or at which sizes, and its targets."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import texts
from shapes import SHAPES

from comparison import engine_cases, feature_cases
from comparison.engine_cases import generation
from comparison.figures import Figure
from comparison.testbed import Testbed


class ComparisonCase(NamedTuple):
    name: str
    interface: str
    measure: Callable[[Testbed], Iterable[Figure]]


def engine_case(name, model, measure, **arguments):
    return ComparisonCase(name, "engine", lambda bed: measure(bed, bed.file or bed.model(model), **arguments))


def _shape_case(name, shape):
    """A model in one format, or in the shape of a real one."""
    if shape.format:
        return engine_case(name, f"random-{name}", generation, prompt=100, targets=_targets((1.3, 1.3), (1, 1)))
    return engine_case(name, f"random-{name}", generation, prompt=301, targets=(1.8, 1.5), sample=True)


def _feature_cases(name, job, unit, sizes, primed=False):
    measure = partial(feature_cases.measure, job=job, sizes=sizes, unit=unit, primed=primed)
    return [ComparisonCase(name, via, partial(measure, interface=via)) for via in ("python", "cli", "http")]


def _targets(llama_cpp, ik=(None, None)):
    """For prefill and for decoding, by peer."""
    return [{"llama.cpp": first, "ik_llama.cpp": second} for first, second in zip(llama_cpp, ik)]


_MAIN = "1.7b-q4_k_m"
_TARGETS = {
    _MAIN: _targets((2.2, 1.8), (1.75, 1.8)),
    "1.7b-q4_0": _targets((2.2, 1.8), (2.0, 2.0)),
    "1.7b-iq4_xs": _targets((1.5, 2.0), (1.4, 1.7)),
    "1.7b-q8_0": _targets((1.8, 1.5), (1.4, 1.8)),
    "1.7b-q3_k_m": _targets((None, None), (1.9, 1.8)),
    "360m-q8_0": _targets((1.8, 2.0), (1.6, 2.0)),
    "135m-q8_0": _targets((1.7, 2.2)),
    "360m-f16": _targets((1.2, 1.5)),
}
_SMALL_AND_LARGE = ("135m-q8_0", _MAIN)

CASES = [
    *(engine_case(model, model, generation, targets=targets) for model, targets in _TARGETS.items()),
    engine_case("depth", "360m-q4_0", generation, prompt=4096, targets=_targets((2.0, 2.8), (2.0, 3.3))),
    engine_case("streams", _MAIN, generation, prompt=32, streams=7, targets=(2.2, 3.0)),
    engine_case("embed", "minilm-f16", engine_cases.embedding, target={"llama.cpp": 2}),
    engine_case("embed-one", "minilm-q8_0", engine_cases.embedding, count=1, words=12, target=1.5),
    engine_case("embed-short", "minilm-q8_0", engine_cases.embedding, count=400, words=(4, 40), target=1.5),
    engine_case("embed-long", "minilm-q8_0", engine_cases.embedding, count=64, words=(150, 250), target=1.5),
    engine_case("embed-many", "minilm-q8_0", engine_cases.embedding, count=10_000, words=(4, 40), target=1.5),
    engine_case("oversize", "1.7b-f16", engine_cases.oversize, share=0.9),
    engine_case("oversize-experts", "random-experts", engine_cases.oversize, share=0.8),
    engine_case("start", _MAIN, engine_cases.start),
    engine_case("memory", _MAIN, engine_cases.memory),
    *(
        engine_case(f"kl-{type}", f"135m-{type}", engine_cases.divergence, float32="135m-f32")
        for type in ("q8_0", "q4_k_m", "q4_0")
    ),
    engine_case("kl-1.7b", _MAIN, engine_cases.divergence, float32="1.7b-f32"),
    *(
        engine_case(
            f"kl-cache-{size}-{type}", f"{size}-f16", engine_cases.divergence, float32=f"{size}-f32", kv_type=type
        )
        for size in ("135m", "1.7b")
        for type in ("q8_0", "q4_0")
    ),
    *(_shape_case(name, shape) for name, shape in SHAPES.items() if name not in ("embedding", "diffusion")),
    engine_case("latent-depth", "random-latent", generation, prompt=3000, targets=(1.5, 1.5), sample=True),
    engine_case("embedding", "random-embedding", engine_cases.embedding, count=12, words=12, target=1.5),
    engine_case("diffusion", "random-diffusion", engine_cases.denoising),
    engine_case("rewrite-text", _MAIN, engine_cases.speculation, request=texts.REWRITE_TEXT, target=1.8),
    engine_case("rewrite-code", _MAIN, engine_cases.speculation, request=texts.REWRITE_CODE, target=1.8),
    engine_case("free-prose", _MAIN, engine_cases.speculation, request=texts.FREE_PROSE, target=0.97),
    engine_case("draft-greedy", _MAIN, engine_cases.drafting, draft="135m-q8_0", temperature=0, target=1.6),
    engine_case("draft-sampled", _MAIN, engine_cases.drafting, draft="135m-q8_0", temperature=0.8, target=1.4),
    # Listing comes first of these, since the others add to the stores.
    *_feature_cases("list", feature_cases.list_models, "models", (2, 20, 200)),
    *_feature_cases("start", partial(feature_cases.first_token, "start"), "", _SMALL_AND_LARGE, primed=True),
    *_feature_cases("load", partial(feature_cases.first_token, "load"), "", _SMALL_AND_LARGE, primed=True),
    *_feature_cases("tokenize", feature_cases.tokenize, "characters", (1_000, 1_000_000, 10_000_000)),
    *_feature_cases("chat", feature_cases.chat, "turns", (2, 50, 500), primed=True),
    *_feature_cases("tools", feature_cases.tools, "tools", (1, 10, 100), primed=True),
    *_feature_cases("schema", feature_cases.schema, "properties", (5, 50, 500)),
    *(
        case
        for name, options in feature_cases.SAMPLERS.items()
        for case in _feature_cases(name, partial(feature_cases.sample, options), "tokens", (4, 32, 320))
    ),
    *_feature_cases("embed", feature_cases.embed, "texts", (1, 1_000, 10_000)),
    *_feature_cases("rerank", feature_cases.rerank, "documents", (1, 100, 1_000)),
    *_feature_cases("images", feature_cases.images, "photos", (1, 10)),
    *_feature_cases("adapter", feature_cases.adapter, "ranks", (4, 16, 160), primed=True),
    *_feature_cases("convert", feature_cases.convert, "", ("135m", "1.7b")),
]
