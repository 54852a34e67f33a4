"""The checks of gpu.py. Each gives errors, and a bound for each."""

import re
import sys
from dataclasses import replace
from functools import partial
from itertools import cycle, product
from pathlib import Path

import numpy as np

import puna
from puna.backends import devices
from puna.backends.cases import CASES
from puna.backends.cases.agreement import worst_error
from puna.backends.gpu import GpuBackend, check
from puna.engine.messages import Encode
from puna.quant import FORMATS
from puna.quant.random import random_weights

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # for the tiny models of every family

from support import relative_error
from support.edits import loaded_with
from support.outputs import puna_output
from support.sighted import VARIANTS as SIGHTED
from support.sighted import sighted
from support.tiny import FAMILIES, VARIANTS, tiny

_STEPS = [[range(125), range(1), range(20)], [range(125, 145)], [range(145, 150), range(1, 3)], [range(150, 151)]]
_FEW = 9  # tokens, which take the kernels that stream weights
_TEXTS, _TEXT_TOKENS = 24, 17  # together they fit a step, and are too many to stream
_MATRICES = r"(attn|ffn|ssm|time_mix)_(q|k|v|qkv|output|o|in|out|up|down|gate|key|value)(_exps)?\.w"


def _on(device):
    """Settings with which many checks can share a machine."""
    return {"device": device, "threads": 1} | ({"gpu_memory": 1 << 30} if device in devices.DRIVERS else {})


def _operation(driver, number):
    """Tensor cores round to float16, and a quantized cache can round the other way."""
    case, device = CASES[number], devices.find(driver, named=True)[0]
    rounds = (device.traits.tensor_cores and "MatMul" in case.operation) or "cache" in case.variant
    return [(worst_error(case, GpuBackend(device), _STEPS), 1e-3 if rounds else 1e-5)]


def _first_use(driver):
    """It includes sampling."""
    check.verify(devices.find(driver, named=True)[0])
    return []


def _shortened(model):
    decoder_tokens = model.decoder_tokens and model.decoder_tokens[:_FEW]
    return replace(model, tokens=model.tokens[:_FEW], decoder_tokens=decoder_tokens)


def _family(driver, name):
    """In float32 against transformers if that has the family, and otherwise, as with few tokens, the reference."""
    model = tiny(name)

    def output(text, device):
        return puna_output(text, puna.load(model.gguf, **_on(device)))

    right = output(model, "reference") if model.variant.oracle == "llama.cpp" else model.expected
    few = [output(_shortened(model), device) for device in (driver, "reference")]
    return [(relative_error(output(model, driver), right), 1e-3), (relative_error(*few), 1e-3)]


def _sighted(driver, name):
    model = sighted(name)

    def logits(device):
        with puna.load(model.gguf, **_on(device)) as loaded:
            return loaded.logits(model.prompt, images=model.images)

    right = model.expected if model.model else logits("reference")
    return [(relative_error(logits(driver)[-len(right) :], right), 1e-3)]


def _rows(model, loaded, few):
    """Many rows of results, all from steps that stream weights, or all from steps that take tiles.

    The last layer of a pooled model has one row for each text, so it takes tiles only in a batch of many.
    """
    if model.variant.output in ("logits", "states"):
        return puna_output(_shortened(model) if few else model, loaded)
    texts = [model.tokens[i : i + (_FEW if few else _TEXT_TOKENS)] for i in range(_TEXTS)]
    with loaded:
        requests = [
            Encode(batch, loaded._prompts.pooling) for batch in ([[text] for text in texts] if few else [texts])
        ]
        return np.vstack([event.values for request in requests for event in loaded._events(request)])


def _family_in(driver, name, format):
    """With random weights of a format, against the reference. Activations of 8 bits may cost what they do on the CPU.

    An error is that of the median row, since rounding can change a token's experts. It is measured against the size of
    all the rows, since a single score may be next to zero.
    """
    model, format, rng = tiny(name, wide=True), FORMATS[format], np.random.default_rng(0)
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

    (tiled,), (streamed, cpu) = errors(driver, few=False), errors(driver, "cpu", few=True)
    return [(tiled, 1e-2), (streamed, 2 * cpu + 1e-3)]


def every_check(driver, exhaustive):
    wide = [name for name in FAMILIES if VARIANTS[name].wide]
    pairs = product(wide, FORMATS) if exhaustive else zip(wide * -(-len(FORMATS) // len(wide)), cycle(FORMATS))
    return {
        "first use": partial(_first_use, driver),
        **{f"operation {case}": partial(_operation, driver, i) for i, case in enumerate(CASES)},
        **{f"family {name}": partial(_family, driver, name) for name in VARIANTS},
        **{f"vision {name}": partial(_sighted, driver, name) for name in SIGHTED},
        **{f"format {format} in {name}": partial(_family_in, driver, name, format) for name, format in pairs},
    }
