"""The random models that are timed."""

from dataclasses import replace
from pathlib import Path

from shapes import SHAPES, write_random_model

import puna

_LLAMA_2 = {"feed_forward_length": 11008, "attention.head_count_kv": 32}
_TINY = {"block_count": 2, "embedding_length": 256, "feed_forward_length": 512, "context_length": 512}
_TINY |= {"attention.head_count": 2, "attention.head_count_kv": 2}
_TINY_EXPERTS = {"expert_count": 8, "expert_used_count": 2, "expert_feed_forward_length": 256}


def _with(shape, settings, **changes):
    return replace(shape, settings=shape.settings | settings, **changes)


_7B = _with(SHAPES["dense"], _LLAMA_2, vocabulary=32000, format="Q4_0")
# Four layers are quick to make and to replay, and their weights still overflow a GPU's cache.
MODELS = {
    "7B Q4_0": _7B,
    "8B Q4_K_M": SHAPES["dense"],
    "experts Q4_K_M": SHAPES["experts"],
    "0.6B Q4_K_M": SHAPES["vocabulary"],
    "4 layers of 7B Q4_0": _with(_7B, {"block_count": 4}),
    "4 layers of 8B Q4_K_M": _with(SHAPES["dense"], {"block_count": 4}),
    "4 layers of experts Q4_K_M": _with(SHAPES["experts"], {"block_count": 4}),
}


def shape_of(name, tiny):
    shape = MODELS[name]
    experts = _TINY_EXPERTS if "expert_count" in shape.settings else {}
    return _with(shape, _TINY | experts, vocabulary=1000) if tiny else shape


def load(setup, name, **settings):
    """It is written at its first use."""
    path = Path(setup.work, f"{'tiny ' * setup.tiny}{name}.gguf")
    if not path.exists():
        write_random_model(shape_of(name, setup.tiny), path)
    return puna.load(path, speculate=False, **{"device": setup.driver} | settings)


def load_on_gpu(setup, name):
    """A model that spilled to the CPU would give a figure that is not the GPU's."""
    model = load(setup, name)
    if model.plan.weights:
        raise RuntimeError(f"{name} does not fit on the GPU")
    return model
