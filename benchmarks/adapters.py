"""Times a model with and without LoRA adapters on all its layers' matrices: `python benchmarks/adapters.py MODEL`."""

import tempfile
from pathlib import Path

import click
import numpy as np

import puna
from puna.gguf.lazy_tensor import LazyTensor
from puna.gguf.writer import write_file

PROMPT = 256
REPLY = 48


@click.command()
@click.argument("path", type=click.Path(exists=True))
@click.option("--rank", default=16)
@click.option("--threads", default=2)
def main(path, rank, threads):
    with tempfile.TemporaryDirectory() as folder:
        single, half = (random_adapter(path, rank, type, Path(folder) / f"{type}.gguf") for type in ("F32", "F16"))
        cases = {"No adapter": [], "One, F32": [single], "One, F16": [half], "Four, F16": [half] * 4}
        for name, adapters in cases.items():
            with puna.load(path, adapters=adapters, threads=threads, speculate=False, context=1024) as model:
                reading, decoding = np.max([speeds(model) for _ in range(2)], 0)
            click.echo(f"{name:<12}{reading:7.1f} prompt tokens a second{decoding:7.1f} decoded")


def random_adapter(path, rank, type, out):
    model = puna.show(path)
    random = np.random.default_rng(0)
    tensors = {}
    for name, (_, shape, _) in model.tensors.items():
        if name.startswith("blk.") and len(shape) > 1:
            for half, size in {"a": (*shape[:-2], rank, shape[-1]), "b": (*shape[:-1], rank)}.items():
                values = random.normal(0, 0.005, size).astype(f"float{type[1:]}")
                tensors[f"{name}.lora_{half}"] = LazyTensor(size, values.view, type)
    metadata = {"general.architecture": model.metadata["general.architecture"], "general.type": "adapter"}
    return write_file(out, metadata | {"adapter.type": "lora"}, tensors)[0]


def speeds(model):
    usage = model.generate(list(range(100, 100 + PROMPT)), max_tokens=REPLY + 1, ignore_eos=True, cache=False).usage
    return PROMPT / usage.prompt_seconds, REPLY / usage.completion_seconds


if __name__ == "__main__":
    main()
