"""The jobs of the engine cases, done with puna's public interface."""

import sys
import time
from pathlib import Path

from protocol import serve

import puna


def generate(path, threads, prompt, tokens, streams, sample):
    from puna.workshop.bench.timing import time_generation

    model = puna.load(path, threads=threads, speculate=False)
    time_generation(model, min(prompt, 32), 4, streams=streams)
    return time_generation(model, prompt, tokens, streams=streams, temperature=0.8 * sample)._asdict()


def embed(path, threads, texts):
    model = puna.load(path, threads=threads)
    model.embed(texts[:8])
    start = time.perf_counter()
    model.embed(texts)
    seconds = time.perf_counter() - start
    return {"rate": sum(len(model.tokenize(text, add_special=True)) for text in texts) / seconds}


def chat(path, threads, messages, tokens):
    model = puna.load(path, threads=threads, speculate=False)
    usage = model.chat(messages, max_tokens=tokens, ignore_eos=True, temperature=0).usage
    return {"finished": time.time(), "length": usage.prompt_tokens + usage.completion_tokens}


def logits(path, threads, ids, out, kv_type="f16"):
    model = puna.load(path, threads=threads, kv_type=kv_type)
    model.logits(ids)
    start = time.perf_counter()
    result = model.logits(ids)
    seconds = time.perf_counter() - start
    Path(out).write_bytes(result.data)
    return {"rate": len(ids) / seconds}


def answer(path, threads, request, tokens, speculate):
    from puna.workshop.bench.timing import rates

    model = puna.load(path, threads=threads, speculate=speculate)
    model.chat("Hello.", max_tokens=4)
    start = time.perf_counter()
    pieces = model.chat(request, stream=True, max_tokens=tokens, temperature=0)
    return rates(start, [[(time.perf_counter(), piece) for piece in pieces]])._asdict()


def chats(path, threads, draft, requests, temperature):
    """The same replies with and without a draft, by turns in one process, since memory's speed differs by process."""
    plain = puna.load(path, threads=threads, speculate=False)
    models = {"plain": plain, "drafted": puna.load(path, threads=threads, draft=draft)}
    seconds = dict.fromkeys(models, 0.0)
    tokens = dict.fromkeys(models, 0)
    for model in models.values():
        model.chat("Hello.", max_tokens=4)
    for seed, request in enumerate(requests):
        for name, model in models.items():
            start = time.perf_counter()
            tokens[name] += len(model.chat(request, max_tokens=200, temperature=temperature, seed=seed).tokens)
            seconds[name] += time.perf_counter() - start
    return {name: tokens[name] / seconds[name] for name in models}


def quantize(source, out, type, threads, imatrix):
    """The time leaves out importing, as llama.cpp's leaves out loading its library."""
    run = puna.quantize
    wall = time.perf_counter()
    processor = time.process_time()
    run(source, out, type, threads=threads, imatrix=imatrix)
    return {"seconds": time.perf_counter() - wall, "processor": time.process_time() - processor}


def see(path, projector, threads, text, photo):
    model = puna.load(path, projector=projector, threads=threads)
    model.generate("Hello", max_tokens=1)
    start = time.perf_counter()
    (piece, *_) = model.stream(text, images=photo, max_tokens=1, temperature=0)
    slots = piece.prompt.count(*model.tokenize("<image>", parse_special=True))
    return {"seconds": time.perf_counter() - start, "image_tokens": slots}


if __name__ == "__main__":
    serve(sys.modules[__name__])
