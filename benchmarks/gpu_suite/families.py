"""Every family on the GPU, with the tests' tiny models, which need PyTorch and transformers."""

import re
import sys
from dataclasses import replace
from itertools import cycle, product
from pathlib import Path

import numpy as np

import puna
from gpu_suite.checks import compared
from gpu_suite.runner import Part
from puna.backends import devices
from puna.engine.messages import Encode
from puna.quant import FORMATS
from puna.quant.random import random_weights

sys.path.append(str(Path(__file__).parents[2] / "tests"))

from support import relative_error
from support.edits import loaded_with
from support.outputs import puna_output
from support.tiny import FAMILIES, VARIANTS, tiny

_FEW = 9  # tokens, which take the kernels that stream weights
# Together these fit a step, and are too many rows for GEMV.
_TEXTS = 24
_TEXT_TOKENS = 17
_MATRICES = r"(attn|ffn|ssm|time_mix)_(q|k|v|qkv|output|o|in|out|up|down|gate|key|value)(_exps)?\.w"


def _on(device):
    """Settings with which many checks can share a machine."""
    return {"device": device, "threads": 1} | ({"gpu_memory": 1 << 30} if device in devices.DRIVERS else {})


def _shortened(model):
    decoder_tokens = model.decoder_tokens and model.decoder_tokens[:_FEW]
    return replace(model, tokens=model.tokens[:_FEW], decoder_tokens=decoder_tokens)


def family(setup, name):
    """In float32 against transformers if that has the family, and otherwise, as with few tokens, the reference."""
    model = tiny(name)

    def output(text, device):
        return puna_output(text, puna.load(model.gguf, **_on(device)))

    right = output(model, "reference") if model.variant.oracle == "llama.cpp" else model.expected
    few = [output(_shortened(model), device) for device in (setup.driver, "reference")]
    yield compared("many tokens", relative_error(output(model, setup.driver), right), 1e-3)
    yield compared("few tokens", relative_error(*few), 1e-3)


def vision(setup, name):
    from support.vision_models import vision_model

    model = vision_model(name)

    def logits(device):
        with puna.load(model.gguf, **_on(device)) as loaded:
            return loaded.logits(model.prompt, images=model.images)

    right = model.expected if model.model else logits("reference")
    yield compared("logits", relative_error(logits(setup.driver)[-len(right) :], right), 1e-3)


def _rows(model, loaded, few):
    """Many rows of results, all from steps that stream weights, or all from steps that take tiles.

    The last layer of a pooled model has one row for each text, so it takes tiles only in a batch of many.
    """
    if model.variant.output in ("logits", "states"):
        return puna_output(_shortened(model) if few else model, loaded)
    texts = [model.tokens[i : i + (_FEW if few else _TEXT_TOKENS)] for i in range(_TEXTS)]
    with loaded:
        requests = [
            Encode(batch, loaded._runtime.prompts.pooling) for batch in ([[text] for text in texts] if few else [texts])
        ]
        return np.vstack([event.values for request in requests for event in loaded._runtime.events(request)])


def family_in(setup, name, format):
    """With random weights of a format, against the reference. Activations of 8 bits may cost what they do on the CPU.

    An error is that of the median row, since rounding can change a token's experts. It is measured against the size of
    all the rows, since a single score may be next to zero.
    """
    model = tiny(name, wide=True)
    format = FORMATS[format]
    rng = np.random.default_rng(0)
    tensors = {
        key: replace(tensor, format=format, data=random_weights(format, tensor.shape, rng), mapping=None)
        for key, tensor in puna.gguf.read(model.gguf).tensors.items()
        if re.search(_MATRICES, key) and len(tensor.shape) > 1 and tensor.shape[-1] % format.block == 0
    }
    assert tensors, f"no matrix of {name} can be {format}"

    def errors(*tried, few):
        right, *rest = (
            _rows(model, loaded_with(model.gguf, (), tensors, **_on(d)), few) for d in ("reference", *tried)
        )
        size = np.linalg.norm(right) / len(right) ** 0.5
        return [float(np.median(np.linalg.norm(rows - right, axis=1)) / size) for rows in rest]

    yield compared("many tokens", *errors(setup.driver, few=False), 1e-2)
    streamed, cpu = errors(setup.driver, "cpu", few=True)
    yield compared("few tokens", streamed, 2 * cpu + 1e-3)


def family_parts(setup):
    wide = [name for name in FAMILIES if VARIANTS[name].wide]
    pairs = product(wide, FORMATS) if setup.exhaustive else zip(wide * -(-len(FORMATS) // len(wide)), cycle(FORMATS))
    yield from (Part(f"family {name}", "families.family", [name]) for name in VARIANTS)
    yield from (Part(f"format {format} in {name}", "families.family_in", [name, format]) for name, format in pairs)


def vision_parts(setup):
    from support.vision_models import (
        VARIANTS as VISION_MODELS,  # it needs private modules of transformers, which others may lack
    )

    return [Part(f"vision {name}", "families.vision", [name]) for name in VISION_MODELS]
