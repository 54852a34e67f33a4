"""The jobs of the interfaces `python`, `cli` and `http`, each of which is timed whole, on fresh inputs."""

import random
from contextlib import suppress
from functools import partial

from texts import CODE, FREE_PROSE, PROSE

from comparison.figures import against_peers
from comparison.workers.protocol import Unsupported

_ENOUGH_SECONDS = 2
_LOGPROBS = 5
_WORDS = sorted({word for word in PROSE.split() if word.isalpha()})
_PLAIN = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repeat_penalty": 1.0}
SAMPLERS = {
    "greedy": {"temperature": 0.0},
    "temperature": {},
    "top-k": {"top_k": 40},
    "top-p": {"top_p": 0.9},
    "min-p": {"min_p": 0.05},
    "typical": {"typical_p": 0.9},
    "penalties": {"repeat_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5},
    "mirostat": {"mirostat": 2},
    "dry": {"dry_multiplier": 0.8},
    "xtc": {"xtc_probability": 0.5},
    "top-n-sigma": {"top_n_sigma": 1.5},
}


def measure(bed, *, interface, job, sizes, unit, primed):
    """`job` is given the inputs, a size and a source of fresh text. The sizes are small, usual and ten times that.

    With `primed`, an untimed request of the same size comes first, as in a chat that is going on.
    """
    engines = bed.engines(interface)
    rng = random.Random()
    for size in sizes[:-1] if bed.quick else sizes:
        next_job = partial(job, bed.inputs, size, rng)
        if primed or size == sizes[0]:
            _warm_up(engines, next_job())
        results = bed.medians(engines, next_job, _ENOUGH_SECONDS)
        label = f"{size:,} {unit}" if unit else size
        yield from against_peers(f"{label}, s", results, "seconds", lower_is_better=True)


def _warm_up(engines, job):
    for engine in engines:
        with suppress(Unsupported):
            engine.run(**job)


def _text(rng, words):
    return " ".join(rng.choices(_WORDS, k=words))


def _user(text):
    return {"role": "user", "content": text}


def _story(rng):
    return _user(f"{FREE_PROSE} Use the words: {_text(rng, 3)}.")


def first_token(method, inputs, size, rng):
    return {"method": method, "model": inputs.model(f"first-{size}"), "prompt": "Why is the sky blue?"}


def tokenize(inputs, size, rng):
    """Words are shuffled and numbered, since a tokenizer remembers those that it has seen."""
    words = (PROSE + CODE).split(" ")
    text = " ".join(
        word + str(rng.randrange(10_000)) * (rng.random() < 0.1) for word in rng.choices(words, k=size // 4)
    )
    return {"method": "tokenize", "model": inputs.model("chat"), "text": text[:size]}


def chat(inputs, turns, rng):
    fixed = random.Random(turns)
    earlier = [{"role": ("user", "assistant")[i % 2], "content": _text(fixed, 6)} for i in range(turns // 2 * 2)]
    return {"method": "chat", "model": inputs.model("chat"), "messages": [*earlier, _story(rng)]}


def _object(rng, properties):
    kinds = [{"type": "string"}, {"type": "integer"}, {"enum": rng.sample(_WORDS, 3)}, {"type": "boolean"}]
    named = {f"{rng.choice(_WORDS)}_{i}": kinds[i % len(kinds)] for i in range(properties)}
    return {"type": "object", "properties": named, "required": list(named)}


def tools(inputs, count, rng):
    fixed = random.Random(count)
    functions = [
        {"name": f"{fixed.choice(_WORDS)}_{i}", "description": _text(fixed, 3), "parameters": _object(fixed, 2)}
        for i in range(count)
    ]
    tools = [{"type": "function", "function": function} for function in functions]
    return {"method": "chat", "model": inputs.model("tools"), "messages": [_story(rng)], "tools": tools}


def schema(inputs, properties, rng):
    schema = _object(rng, properties)
    return {"method": "chat", "model": inputs.model("chat"), "messages": [_story(rng)], "schema": schema}


def sample(options, inputs, tokens, rng):
    prompt = f"{_text(rng, 2)}. {PROSE[:120]}"
    options = _PLAIN | options | {"seed": rng.randrange(1 << 30)}
    job = {"method": "sample", "model": inputs.model("chat"), "prompt": prompt, "tokens": tokens}
    return job | {"logprobs": _LOGPROBS, "options": options}


def embed(inputs, count, rng):
    texts = [_text(rng, rng.randint(4, 24)) for _ in range(count)]
    return {"method": "embed", "model": inputs.model("embedder"), "texts": texts}


def rerank(inputs, count, rng):
    documents = [_text(rng, rng.randint(20, 60)) for _ in range(count)]
    return {"method": "rerank", "model": inputs.model("reranker"), "query": _text(rng, 8), "documents": documents}


def images(inputs, count, rng):
    photos = [str(inputs.photo(rng)) for _ in range(count)]
    return {"method": "chat", "model": inputs.model("vision"), "messages": [_story(rng)], "images": photos}


def adapter(inputs, rank, rng):
    messages = [_user(f"{_text(rng, 100)}. {FREE_PROSE}")]
    return {"method": "chat", "model": inputs.model(f"adapted-{rank}"), "messages": messages}


def convert(inputs, size, rng):
    return {"method": "convert", "folder": str(inputs.folder(size))}


def list_models(inputs, count, rng):
    inputs.stock(count)
    return {"method": "list", "count": count}
