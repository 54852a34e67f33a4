"""Compares puna's quantizing with llama.cpp's, and prints rows of Markdown tables.

llama.cpp's files and the base model's logits are kept in a folder, so a long comparison can be run in pieces.
"""

import ast
import json
import sysconfig
import time
from functools import cached_property
from pathlib import Path
from pydoc_data.topics import topics

import click
import numpy as np
import texts
from comparison.engines import PUNA, LlamaCpp
from comparison.model_files import CACHE, model_file

import puna
from puna import gguf
from puna.files import replacing
from puna.gguf import imatrix_file
from puna.quant import FORMATS
from puna.system import usable_cores
from puna.workshop.quantize.encoders import WeightEncoder
from puna.workshop.quantize.encoders.methods import METHODS
from puna.workshop.quantize.mixes import MIXES

_NEEDS_IMATRIX = ("IQ1", "IQ2", "IQ3_XS", "IQ3_XXS", "Q2_K_S")  # the mixes that llama.cpp refuses without one
_SLICED = ("blk.3.attn_v", "blk.10.ffn_up", "blk.15.ffn_down", "blk.20.attn_output")
_SLICE = 128, 2048


def calibration_text():
    """From Python's language reference."""
    return "\n\n".join(text[:900] for _, text in sorted(topics.items()))


def held_out_text():
    """Prose, code, and the essays in some of Python's own modules."""
    library = Path(sysconfig.get_path("stdlib"))
    essays = []
    for module in ("heapq", "turtle", "difflib", "pickletools"):
        nodes = ast.walk(ast.parse((library / f"{module}.py").read_text()))
        strings = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
        essays.append(max(strings, key=len)[:3000])
    return "\n\n".join([texts.PROSE, texts.CODE, *essays])


class Bench:
    def __init__(self, model, models, work, peer_python, threads):
        self.peer = LlamaCpp(peer_python)
        self.threads = threads
        self.work = work / model
        self.source = model_file(models, f"{model}-f16", self.peer)
        self.ours = self.work / "puna.gguf"
        self.work.mkdir(parents=True, exist_ok=True)

    @cached_property
    def imatrix(self):
        if not (path := self.work / "imatrix.gguf").exists():
            puna.imatrix(self.source, calibration_text(), path, chunks=8, threads=self.threads)
        return path

    def importance(self, tensor):
        return self._entries.importance(tensor.name, tensor.shape)

    @cached_property
    def _entries(self):
        return imatrix_file.read(self.imatrix)

    def divergence(self, path):
        if not (base := self.work / "base.logits").exists():
            cut = {"context": 384, "stride": 383, "chunks": 4 if self.work.name == "1.7b" else 8}
            puna.perplexity(self.source, held_out_text(), save=base, threads=self.threads, **cut)
        return puna.perplexity(path, base=base, threads=self.threads).base.kl

    def quantize_with_peer(self, type, weighted, out):
        archive = self.work / "importance.npz" if weighted else None
        if archive:
            tensors = gguf.read(self.source).tensors
            np.savez(archive, **{name: self.importance(tensors[name]) for name in self._entries.entries})
        return self.peer.run(
            "quantize", source=self.source, out=out, type=type, threads=self.threads, importance=archive
        )

    def quantize(self, type, weighted):
        imatrix = self.imatrix if weighted else None
        return PUNA.run("quantize", source=self.source, out=self.ours, type=type, threads=self.threads, imatrix=imatrix)

    def theirs(self, type, weighted):
        """The size, formats and divergence of llama.cpp's file. A file of the record's name is used if it is there."""
        record = self.work / f"{type.lower()}{'-imatrix' * weighted}.json"
        if not record.exists():
            if not (path := record.with_suffix(".gguf")).exists():
                with replacing(path) as partial:
                    self.quantize_with_peer(type, weighted, partial)
            found = {"size": path.stat().st_size, "formats": _formats(path), "kl": self.divergence(path)}
            record.write_text(json.dumps(found))
            path.unlink()
        return json.loads(record.read_text())


def _formats(path):
    return {name: tensor.format.name for name, tensor in gguf.read(path).tensors.items()}


def _row(*cells):
    click.echo(f"| {' | '.join(cells)} |")


_types = click.argument("types", nargs=-1, type=click.Choice(list(MIXES), case_sensitive=False))
_weighted = click.option("--imatrix", "weighted", is_flag=True, help="Give both the same importance matrix.")


@click.group(help=__doc__)
@click.option("--model", type=click.Choice(["135m", "360m", "1.7b"]), default="1.7b", show_default=True)
@click.option("--models", type=Path, default=CACHE / "models", help="Holds 1.7b-f16.gguf and so on, or gets them.")
@click.option("--work", type=Path, default=CACHE / "quantizing", help="For what is kept between runs.")
@click.option("--peer-python", type=Path, help="A Python that has llama-cpp-python. By default one is built.")
@click.option("--threads", type=click.IntRange(min=1), default=usable_cores)
@click.pass_context
def main(ctx, **options):
    ctx.obj = Bench(**options)


@main.command()
@_types
@_weighted
@click.pass_obj
def divergence(bench, types, weighted):
    """Mix, MiB, whether the formats are the same, llama.cpp's KL, puna's, and the ratio."""
    # llama.cpp makes no NVFP4, and stops at a width that Q1_0 does not divide.
    usual = [name for name, mix in MIXES.items() if mix.main.quantized and name not in ("NVFP4", "Q1_0")]
    for type in types or [name for name in usual if weighted or not name.startswith(_NEEDS_IMATRIX)]:
        theirs = bench.theirs(type, weighted)
        bench.quantize(type, weighted)
        same = _formats(bench.ours) == theirs["formats"]
        kl = bench.divergence(bench.ours)
        figures = f"{theirs['kl']:.4f}", f"{kl:.4f}", f"{kl / theirs['kl']:.2f}"
        _row(type, f"{bench.ours.stat().st_size / 2**20:.0f}", "yes" if same else "**no**", *figures)


@main.command()
@_types
@click.pass_obj
def size(bench, types):
    """Mix, its bytes and KL in llama.cpp, those of --size, and the ratio. Both have an importance matrix."""
    for type in types or ["Q4_K_M"]:
        theirs = bench.theirs(type, True)
        made = puna.quantize(
            bench.source, bench.ours, size=theirs["size"], imatrix=bench.imatrix, threads=bench.threads
        )
        kl = bench.divergence(bench.ours)
        _row(
            type,
            f"{theirs['size']:,}",
            f"{theirs['kl']:.4f}",
            f"{made.size:,}",
            f"{kl:.4f}",
            f"{kl / theirs['kl']:.2f}",
        )


@main.command()
@_types
@_weighted
@click.pass_obj
def speed(bench, types, weighted):
    """Mix; seconds for llama.cpp and puna, and the ratio; then the same in processor time. Kernels are cached."""
    for type in types or ["Q4_K_M"]:
        bench.quantize(type, weighted)
        bench.ours.unlink()
        runs = [bench.quantize_with_peer(type, weighted, bench.ours)]
        bench.ours.unlink()
        runs.append(bench.quantize(type, weighted))
        pairs = [[run[kind] for run in runs] for kind in ("seconds", "processor")]
        _row(type, *(cell for a, b in pairs for cell in (f"{a:.1f}", f"{b:.1f}", f"{a / b:.1f}x")))


@main.command()
@click.argument("names", nargs=-1, type=click.Choice(list(METHODS), case_sensitive=False))
@click.pass_obj
def encoders(bench, names):
    """Format; without and then with an importance matrix, puna's error over ggml's and the ns a weight of each."""
    tensors = [gguf.read(bench.source).tensors[f"{name}.weight"] for name in _SLICED]
    rows, width = _SLICE
    weights = np.stack([t.data.view(np.float16).reshape(t.shape)[:: t.shape[0] // rows, :width] for t in tensors])
    importance = np.stack([bench.importance(tensor)[0, :width] for tensor in tensors])
    np.savez(bench.work / "rows.npz", weights=weights, importance=importance)
    for name in names or METHODS:
        plain = (
            ["", "", ""] if name in ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS") else _encoder(bench, name, weights, None)
        )
        _row(name, *plain, *_encoder(bench, name, weights, importance))


def _encoder(bench, name, weights, importance):
    format = FORMATS[name]
    out = bench.work / "rows.bin"
    weighted = importance is not None
    layout = {"type_id": format.id, "block": format.block, "size": format.size}
    theirs = bench.peer.run("encode", rows=bench.work / "rows.npz", out=out, weighted=weighted, **layout)["processor"]
    tensor = gguf.Tensor("slices", weights.shape, FORMATS["F16"], weights.view(np.uint8).ravel())
    with WeightEncoder(1, guessed_importance=not weighted) as encoder:
        encoder.encode(tensor, format, importance)
        start = time.process_time()
        data = encoder.encode(tensor, format, importance)
        ours = time.process_time() - start

    def errors(data):
        squares = np.square(format.decode(data).reshape(weights.shape) - weights)
        return (squares * importance[:, None] if weighted else squares).sum((1, 2))

    ratio = np.mean(errors(data) / errors(np.fromfile(out, np.uint8)))
    return f"{ratio:.2f}", *(f"{seconds / weights.size * 1e9:.1f}" for seconds in (theirs, ours))


if __name__ == "__main__":
    main()
