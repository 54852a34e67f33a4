"""Checks and times a GPU, with models that it makes itself, so it needs no network: `python benchmarks/gpu.py`.

It needs the extra `test`. Its status is 1 if anything is wrong. Checks run side by side, and timings alone.
"""

import multiprocessing
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import cycle, product
from pathlib import Path
from statistics import median

import click
import numpy as np
from shapes import SHAPES, write_random_model

import puna
from puna.backends import devices
from puna.backends.cases import CASES
from puna.backends.gpu import check
from puna.quant import FORMATS
from puna.quant.random import random_weights
from puna.system import usable_cores
from puna.tools.benchmarking.timing import time_generation

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # for the tiny models of every family

_STEPS = [[range(125), range(1), range(20)], [range(125, 145)], [range(145, 150), range(1, 3)], [range(150, 151)]]
_FEW = 9  # tokens, which take the kernels that stream weights
_LLAMA_7B = {"block_count": 32, "feed_forward_length": 11008, "attention.head_count_kv": 32, "context_length": 4096}
_TINY = {"block_count": 2, "embedding_length": 256, "feed_forward_length": 512, "context_length": 256}
_TINY |= {"attention.head_count": 2, "attention.head_count_kv": 2}
_TINY_EXPERTS = {"expert_count": 8, "expert_used_count": 2, "expert_feed_forward_length": 256}
_TARGETS = {("7B Q4_0", 1): "  (targets on an H100: 22,500 and 560)"}


def _operation(driver, number):
    """Errors, each with its bound. Tensor cores round to float16, and a quantized cache can round the other way."""
    case, device = CASES[number], devices.find(driver, named=True)[0]
    rounds = (device.traits.tensor_cores and "MatMul" in case.operation) or "cache" in case.variant
    return [(check.worst_error(case, device, _STEPS), 1e-3 if rounds else 1e-5)]


def _family(driver, name):
    """In float32 against the family's oracle, and with few tokens against the reference."""
    from support import relative_error
    from support.outputs import puna_output
    from support.tiny import tiny

    model = tiny(name)
    short = replace(model, tokens=model.tokens[:_FEW])
    ours, few, right = (
        puna_output(text, puna.load(model.gguf, device=device))
        for text, device in ((model, driver), (short, driver), (short, "reference"))
    )
    return [(relative_error(ours, model.expected), 1e-3), (relative_error(few, right), 1e-3)]


def _sighted(driver, name):
    from support import relative_error
    from support.sighted import sighted

    model = sighted(name)
    with puna.load(model.gguf, device=driver) as loaded:
        ours = loaded.logits(model.prompt, images=model.images)[-len(model.expected) :]
    return [(relative_error(ours, model.expected), 1e-3)]


def _family_in(driver, name, format):
    """With random weights of a format, against the reference. Activations of 8 bits may cost what they do on the CPU.

    An error is that of the median row, since rounding can change a token's experts.
    """
    from support.edits import loaded_with
    from support.outputs import puna_output
    from support.tiny import tiny

    model, format, rng = tiny(name, wide=True), FORMATS[format], np.random.default_rng(0)
    tensors = {
        key: replace(tensor, format=format, data=random_weights(format, tensor.shape, rng), mapping=None)
        for key, tensor in puna.gguf.read(model.gguf).tensors.items()
        if re.search(r"(attn|ffn|ssm|time_mix)_(q|k|v|qkv|output|o|in|out|up|down|gate|key|value)(_exps)?\.w", key)
        and len(tensor.shape) > 1
        and tensor.shape[-1] % format.block == 0
    }
    assert tensors, f"no matrix of {name} can be {format}"

    def errors(text, *tried):
        right, *rest = (
            puna_output(text, loaded_with(model.gguf, tensors=tensors, device=d)) for d in ("reference", *tried)
        )
        return [float(np.median(np.linalg.norm(x - right, axis=-1) / np.linalg.norm(right, axis=-1))) for x in rest]

    few = replace(
        model, tokens=model.tokens[:_FEW], decoder_tokens=model.decoder_tokens and model.decoder_tokens[:_FEW]
    )
    (many,), (streamed, cpu) = errors(model, driver), errors(few, driver, "cpu")
    return [(many, max(1e-2, cpu / 4)), (streamed, 2 * cpu + 1e-3)]  # tiles round at least eight times as finely


def _checks(driver, exhaustive):
    from support.sighted import VARIANTS as SIGHTED
    from support.tiny import FAMILIES, VARIANTS

    # A result of one row is streamed through the last layer however long its text is, and has no median.
    wide = [
        name for name in FAMILIES if VARIANTS[name].wide and VARIANTS[name].output not in ("scores", "cls", "lasttoken")
    ]
    pairs = product(wide, FORMATS) if exhaustive else zip(wide * -(-len(FORMATS) // len(wide)), cycle(FORMATS))
    return {
        **{f"operation {case}": partial(_operation, driver, i) for i, case in enumerate(CASES)},
        **{f"family {name}": partial(_family, driver, name) for name in VARIANTS},
        **{f"vision {name}": partial(_sighted, driver, name) for name in SIGHTED},
        **{f"format {format} in {name}": partial(_family_in, driver, name, format) for name, format in pairs},
    }


def _attempt(deadline, function):
    if time.time() > deadline:
        return "skipped", "no time was left"
    try:
        results = function()
    except Exception as error:  # one failure must not hide the rest
        return "WRONG", f"{type(error).__name__}: {error}"
    text = ", ".join(f"{error:.1e} of {bound:.1e}" for error, bound in results)
    return "right" if all(error <= bound for error, bound in results) else "WRONG", text


def _run_checks(checks, workers, deadline):
    verdicts = []
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for name, (verdict, text) in zip(checks, pool.map(partial(_attempt, deadline), checks.values())):
            print(f"{verdict:<8}{name}: {text}", flush=True)
            verdicts.append(verdict)
    print(", ".join(f"{verdicts.count(kind)} {kind}" for kind in ("right", "WRONG", "skipped")))
    return "WRONG" not in verdicts


def _shapes(tiny):
    def resized(shape, settings, **changes):
        small = {"vocabulary": 1000} if tiny else {}
        return replace(shape, settings=shape.settings | settings | (_TINY if tiny else {}), **changes | small)

    return {
        "7B Q4_0": resized(SHAPES["dense"], _LLAMA_7B, vocabulary=32000, format="Q4_0"),
        "7B Q4_K_M": resized(SHAPES["dense"], _LLAMA_7B, vocabulary=32000),
        "experts Q4_K_M": resized(SHAPES["experts"], {"context_length": 4096} | (_TINY_EXPERTS if tiny else {})),
    }


def _streams(tiny):
    return 1, 3 if tiny else 32


def _report(name, streams, time_once, runs):
    time_once()  # compiles
    prefill, decode = map(median, zip(*(time_once() for _ in range(runs))))
    print(f"{name}, {streams} at once: {prefill:,.0f} and {decode:,.1f}{_TARGETS.get((name, streams), '')}", flush=True)


def _time_transformers(shape, prompt, tokens, runs, tiny):
    import torch
    import transformers

    if not (tiny or torch.cuda.is_available()):
        print("transformers: not timed, since this torch cannot use the GPU")
        return
    keys = "embedding_length", "feed_forward_length", "block_count", "attention.head_count"
    names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    config = transformers.LlamaConfig(vocab_size=shape.vocabulary, **dict(zip(names, map(shape.settings.get, keys))))
    with torch.device(place := "cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    def seconds(streams, count):
        ids, start = torch.randint(shape.vocabulary, (streams, prompt), device=place), time.perf_counter()
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **lengths).cpu()
        return time.perf_counter() - start

    def time_once(streams):
        first, whole = seconds(streams, 1), seconds(streams, tokens + 1)
        return streams * prompt / first, streams * tokens / (whole - first)

    for streams in _streams(tiny):
        _report(f"transformers bf16 on {place}", streams, partial(time_once, streams), runs)


def _time_all(driver, tiny):
    prompt, tokens, runs = (20, 4, 1) if tiny else (512, 128, 3)
    print(f"Tokens a second, reading {prompt} and then writing {tokens}:")
    for name, shape in _shapes(tiny).items():
        with tempfile.TemporaryDirectory() as folder:
            write_random_model(shape, path := Path(folder, "model.gguf"))
            with puna.load(path, device=driver, speculate=False) as model:
                for streams in _streams(tiny):
                    _report(
                        "tiny " * tiny + name,
                        streams,
                        partial(time_generation, model, prompt, tokens, streams=streams),
                        runs,
                    )
    _time_transformers(_shapes(tiny)["7B Q4_0"], prompt, tokens, runs, tiny)


@click.command(help=__doc__)
@click.option("--device", "driver", type=click.Choice(list(devices.DRIVERS)), default="cuda", show_default=True)
@click.option("--only", default="", metavar="PATTERN", help="Do the checks whose names match, and 'speed' if it does.")
@click.option("--tiny", is_flag=True, help="Time models so small that a driver on the processor can run them.")
@click.option("--exhaustive", is_flag=True, help="Try every family in every format, which takes far longer.")
@click.option("--workers", type=click.IntRange(1), default=min(12, usable_cores()), help="For the checks.")
@click.option("--seconds", type=float, default=270, show_default=True, help="After which no more checks start.")
def main(driver, only, tiny, exhaustive, workers, seconds):
    deadline, device = time.time() + seconds, devices.find(driver, named=True)[0]
    print(device.identity, flush=True)
    every = {} if only == "speed" else _checks(driver, exhaustive)
    checks = {name: function for name, function in every.items() if re.search(only, name)}
    right = not checks or _run_checks(checks, workers, deadline)
    if re.search(only, "speed"):
        _time_all(driver, tiny)
    sys.exit(not right)


if __name__ == "__main__":
    main()
