"""The arguments of the Python interface."""

import asyncio
import decimal
import inspect
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import puna
from fuzz.case import SETTINGS, target
from fuzz.files import loaded
from fuzz.mutations import mutated, with_some
from fuzz.texts import GRAMMAR, MESSAGES, SCHEMA, TOOL

_TEXT = "Why is the sky blue? " * 9
_OPTIONS = {
    "max_context": 99,
    "stop": ["a"],
    "min_indent": 1,
    "line_deadline": 0.5,
    "ignore_eos": True,
    "n": 2,
    "seed": 1,
    "logprobs": 2,
    "logit_bias": {5: 1.0},
    "cache": False,
    "temperature": 0.5,
    "top_k": 3,
    "top_p": 0.9,
    "mirostat": 1,
    "repeat_penalty": 1.1,
    "dry_multiplier": 1.0,
    "dry_breakers": ["a"],
    "steps": 2,
    "schema": SCHEMA,
    "regex": "a+",
    "grammar": GRAMMAR,
    "images": [],
}
_PROMPT = {"tools": [TOOL], "tool_choice": "weather", "reasoning": True, "template_variables": {"a": 1}}
_FITTING = {"context": 99, "device": "cpu", "draft": "model", "kv_type": "q8_0", "image_tokens": 9, "progress": None}
_FITTING |= {"adapters": [{"path": "lora", "scale": 0.5, "name": "a"}], "projector": "lora", "gpu_memory": None}
_EMBEDDING = {"pooling": "none", "normalize": False, "dimensions": 4}

# For each, the arguments that it needs and those that it may have.
_METHODS = [
    ("generate", {"prompt": "Why?", "max_tokens": 3}, _OPTIONS | {"suffix": "a", "middle": "b", "files": [["a", "b"]]}),
    ("stream", {"prompt": [5, 6], "max_tokens": 3}, _OPTIONS),
    ("agenerate", {"prompt": "Why?", "max_tokens": 3}, _OPTIONS | {"interval": 0.001}),
    ("chat", {"messages": MESSAGES, "max_tokens": 3}, _OPTIONS | _PROMPT | {"stream": True, "reasoning_budget": 1}),
    ("apply_template", {"messages": MESSAGES}, _PROMPT),
    ("tokenize", {"text": "Why?"}, {"add_special": True, "parse_special": True}),
    ("detokenize", {"ids": [5, 6]}, {"special": True}),
    ("logits", {"tokens": [5, 6]}, {"source": None, "images": None}),
    ("predict", {"tokens": [5, 6]}, {"start": 1, "cache": True}),
    ("score", {"tokens": [5, 6]}, {"logprobs": 2}),
    ("hidden_states", {"tokens": [5, 6]}, {"layers": [0, -1]}),
    ("save_state", {"path": "state", "conversation": MESSAGES}, {"conversation": [5, 6]}),
    ("load_state", {"path": "model"}, {}),
    ("with_adapters", {"choice": {"a": 0.5}}, {"choice": [0]}),
    ("embed", {"texts": ["the sky", [5, 6], {"text": "a"}]}, _EMBEDDING),
    ("rerank", {"query": "the sky", "documents": ["blue", {"text": "a"}]}, {}),
]
_FUNCTIONS = [
    ("load", {"name": "model", **SETTINGS}, _FITTING | {"speculate": False, "chat_template": "chatml"}),
    ("fit", {"name": "model"}, _FITTING),
    ("load_tokenizer", {"name": "model"}, {}),
    ("show", {"model": "model"}, {"progress": None}),
    ("convert", {"folder": "folder", "out": "out"}, {"type": "f16", "name": "a", "base": None, "progress": None}),
    ("split", {"model": "model", "out": "out"}, {"max_size": 200_000, "max_tensors": 9, "progress": None}),
    ("merge", {"model": "model", "out": "out"}, {}),
    (
        "edit",
        {"model": "model", "out": "out", "set": {"general.name": "a", "llama.block_count": 2, "b": [1.5]}},
        {"remove": ["general.file_type"], "chat_template": "chatml"},
    ),
    ("fuse", {"model": "small", "adapters": ["lora"], "out": "out"}, {"progress": None}),
    (
        "quantize",
        {"model": "model", "out": "out", "type": "Q8_0", "threads": 1},
        {"overrides": {"attn_.": "f16"}, "pure": True, "requantize": True, "dry_run": True, "imatrix": None},
    ),
]
# These are also given a loaded model.
_MEASURES = [
    ("perplexity", {"text": _TEXT, "context": 8}, {"stride": 4, "chunks": 2, "save": "out", "save_format": "puna"}),
    ("perplexity", {"text": [5, 6] * 9, "context": 8}, {"base": "model", "progress": None}),
    ("imatrix", {"text": _TEXT, "out": "out", "context": 8, "chunks": 1}, {"dataset": "a", "parse_special": True}),
    ("evaluate", {"questions": [{"question": "Why?", "choices": ["a", "b"], "answer": 0}]}, {"answers": "from-0"}),
    ("control_vector", {"positive": ["a"], "negative": ["b"], "out": "out"}, {"method": "mean", "progress": None}),
]


def _objects(sound):
    """What Python has and JSON lacks. Arrays stand only for numbers, since NumPy refuses to compare them with text."""
    arrays = [np.array([5, 6]), np.array([[5.0]]), np.array(5), np.array([], int), np.array(["a"])]
    others = [b"ab", (5, 6), (), {5}, range(3), iter([5, 6]), {1: 2}, {(1,): 2}, {None: 1}, 1j, decimal.Decimal(1)]
    others += [np.uint64(2**63), np.float32(0.5), np.bool_(True), Path("a"), object(), int, len]
    return others + arrays * (type(sound[0] if sound and isinstance(sound, list) else sound) in (int, float))


def _call(case, owner, calls, *first):
    name, needed, optional = calls
    given = with_some(case, needed, optional)
    key = case.choice(list(given))
    given |= {key: mutated(case, {"": given[key]}, _objects(given[key]))[""]}
    case.note(name, given)
    result = getattr(owner, name)(*first, **given)
    if inspect.iscoroutine(result):
        asyncio.run(result)
    elif isinstance(result, Iterator):
        list(result)
    elif name == "load":
        result.close()


@target
def methods(case):
    calls = case.choice(_METHODS)
    path = {"embed": "models/t5encoder", "rerank": "models/bert-reranker"}.get(calls[0])
    Path("model").symlink_to(case.seeds / "chat.gguf")
    _call(case, loaded(case.seeds / path) if path else loaded(case.seeds / "chat.gguf", context=700), calls)


@target
def functions(case):
    for name, path in {"model": "chat.gguf", "small": "models/llama", "lora": "adapters/llama.lora"}.items():
        Path(name).symlink_to(case.seeds / path)
    Path("folder").symlink_to(case.seeds / "folders/llama")
    calls = case.choice(_FUNCTIONS + _MEASURES)
    _call(case, puna, calls, *[loaded(case.seeds / "chat.gguf")] * any(calls is each for each in _MEASURES))
