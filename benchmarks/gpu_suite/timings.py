"""Tokens a second of whole models: puna on the GPU and on the CPU, and transformers beside them."""

import os
import time
from functools import partial
from statistics import median

from gpu_suite import models
from gpu_suite.runner import Part
from puna.workshop.bench.timing import time_generation

_THREADS = (16, 1, 8, 4, 2, 12)  # the most telling come first, in case time runs out


def _rates(time_once, runs):
    time_once()  # compiles
    prefill, decode = map(median, zip(*(time_once() for _ in range(runs))))
    return {"prefill": round(prefill, 1), "decode": round(decode, 1)}


def _lengths(setup):
    return {"prompt": 20, "tokens": 4} if setup.tiny else {"prompt": 512, "tokens": 128}


def on_gpu(setup, name):
    cases = [(1, 0), (3, 0), (1, 64)] if setup.tiny else [(1, 0), (32, 0), (1, 4096), (8, 0), (1, 8192), (1, 16384)]
    with models.load_on_gpu(setup, name) as model:
        for streams, depth in cases:
            case = _lengths(setup) | {"streams": streams, "depth": depth}
            if depth + case["prompt"] + case["tokens"] >= model.context:
                yield case | {"skipped": f"the GPU holds a context of only {model.context}"}
            else:
                yield case | _rates(partial(time_generation, model, **case), 1 if setup.tiny or depth else 3)


def on_cpu(setup, name, threads):
    lengths = _lengths(setup) if setup.tiny else {"prompt": 128, "tokens": 32}
    with models.load(setup, name, device="cpu", threads=threads, context=512) as model:
        yield {"threads": threads} | lengths | _rates(partial(time_generation, model, **lengths), 2)


def with_transformers(setup):
    """In bfloat16, with the shape of the 7B model."""
    import torch
    import transformers

    shape = models.shape_of("7B Q4_0", setup.tiny)
    prompt, tokens = _lengths(setup).values()
    place = "cpu" if setup.tiny and not torch.cuda.is_available() else "cuda"
    keys = "embedding_length", "feed_forward_length", "block_count", "attention.head_count"
    names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    config = transformers.LlamaConfig(vocab_size=shape.vocabulary, **dict(zip(names, map(shape.settings.get, keys))))
    with torch.device(place):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    def seconds(streams, count):
        ids = torch.randint(shape.vocabulary, (streams, prompt), device=place)
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        start = time.perf_counter()
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **lengths).cpu()
        return time.perf_counter() - start

    def time_once(streams):
        first = seconds(streams, 1)
        return streams * prompt / first, streams * tokens / (seconds(streams, tokens + 1) - first)

    for streams in (1, 3 if setup.tiny else 32):
        yield _lengths(setup) | {"streams": streams, "on": place} | _rates(partial(time_once, streams), 1)


def gpu_parts(setup):
    yield from (Part(name, "timings.on_gpu", [name]) for name in ("7B Q4_0", "8B Q4_K_M", "experts Q4_K_M"))
    yield Part("transformers", "timings.with_transformers")


def cpu_parts(setup):
    for threads in (count for count in _THREADS if count <= os.cpu_count()):
        for name in ("7B Q4_0", "0.6B Q4_K_M"):  # the small one shows what it costs to keep threads in step
            yield Part(f"{name} on {threads} threads", "timings.on_cpu", [name, threads])
