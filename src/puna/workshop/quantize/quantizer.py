"""Writes a GGUF file again with its matrices in other formats."""

import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from puna import gguf
from puna.errors import RequestError, UnsupportedError
from puna.files import check_output
from puna.gguf import imatrix_file
from puna.gguf.lazy_tensor import LazyTensor
from puna.gguf.writer import Progress, rewrite, rewritten_size, stored_size
from puna.quant import FORMATS, Format
from puna.workshop.quantize import mixes, sensitivity, size_budget
from puna.workshop.quantize.encoders import FLOAT_TYPES, WeightEncoder, out_of_range
from puna.workshop.quantize.mixes import Mix, Shape
from puna.workshop.quantize.tensors import Recoder, prefetched

log = logging.getLogger("puna")

_IMATRIX_KEYS = [f"quantize.imatrix.{key}" for key in ("file", "dataset", "entries_count", "chunks_count")]


class TensorChange(NamedTuple):
    shape: Shape
    before: str
    after: str
    size: int  # in bytes, after


@dataclass(frozen=True)
class Quantization:
    """What was written, or would be."""

    size: int  # of the file, in bytes
    tensors: dict[str, TensorChange] = field(repr=False)

    @property
    def bits_per_weight(self) -> float:
        changes = self.tensors.values()
        return 8 * sum(change.size for change in changes) / sum(math.prod(change.shape) for change in changes)


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions:
    """The keywords of `puna.quantize`, which explains them."""

    mix: Mix | None = None
    size: int | None = None
    imatrix: Path | None = None
    overrides: Mapping[str, str] = field(default_factory=dict)
    pure: bool = False
    requantize: bool = False
    threads: int | None = None


def quantize(
    source: gguf.ModelFile,
    out: Path | None,
    options: QuantizeOptions,
    progress: Progress | None = None,
    measuring: Progress | None = None,
) -> Quantization:
    """With no `out`, nothing is written."""
    inputs = [options.imatrix] if options.imatrix else []
    imatrix = imatrix_file.read(options.imatrix) if options.imatrix else None
    if out:
        check_output(out, [*source.paths, *inputs])
    with WeightEncoder(options.threads, guessed_importance=not imatrix) as encoder:
        quantizer = _Quantizer(source, options, imatrix, encoder)
        formats = quantizer.mixed(options.mix) if options.mix else quantizer.sized(measuring)
        if not imatrix:
            mixes.warn_if_coarse(formats.values())
        edits = quantizer.edits(formats)
        if out:
            quantizer.check_kept(edits["tensors"])
            ordered = {name: edits["tensors"][name] for name in source.tensors if name in edits["tensors"]}
            with ThreadPoolExecutor(1) as pool:
                tensors = edits["tensors"] | prefetched(ordered, pool)
                rewrite(source, out, metadata=edits["metadata"], tensors=tensors, progress=progress, inputs=inputs)
    return Quantization(rewritten_size(source, **edits), quantizer.changes(edits["tensors"]))


class _Quantizer:
    def __init__(
        self,
        source: gguf.ModelFile,
        options: QuantizeOptions,
        imatrix: imatrix_file.Imatrix | None,
        encoder: WeightEncoder,
    ) -> None:
        self._source = source
        self._options = options
        self._tensors = {name: _untrimmed(tensor, source) for name, tensor in source.tensors.items()}
        self._shapes = {name: tensor.shape for name, tensor in self._tensors.items()}
        self._matrices = [name for name, shape in self._shapes.items() if mixes.is_quantizable(name, shape)]
        if not self._matrices:
            raise RequestError(f"{source.path} has no matrices to quantize; give a model's file")
        lazy = {name: LazyTensor(t.shape, t.data.view, t.format.name) for name, t in self._tensors.items()}
        self._recoder = Recoder(lazy, imatrix, encoder)
        self._overridden = self._overrides()
        if imatrix:
            self._check_imatrix(imatrix)

    def mixed(self, mix: Mix) -> dict[str, Format]:
        if self._options.pure:
            formats = dict.fromkeys(self._matrices, mix.main)
        else:
            formats = mixes.choose(mix, self._shapes, self._source.metadata, bool(self._recoder.imatrix))
        formats = mixes.fitted(formats | self._overridden, self._shapes)
        self._check_sources(self._changed(formats))
        return formats

    def sized(self, progress: Progress | None) -> dict[str, Format]:
        assert self._options.size
        fixed = mixes.fitted(self._overridden, self._shapes)
        shapes = {name: self._shapes[name] for name in self._matrices if name not in fixed}
        self._check_sources([*shapes, *self._changed(fixed)])
        smallest = {name: size_budget.candidates(shape)[0] for name, shape in shapes.items()}
        least = rewritten_size(self._source, **self.edits(smallest | fixed))
        if least > self._options.size:
            raise RequestError(
                f"this model needs at least {math.ceil(least / 2**20):,} MiB ({least:,} bytes); allow more"
            )
        probes = {name: size_budget.probe(shape) for name, shape in shapes.items()}
        divergences = sensitivity.measure(self._source, self._recoder, probes, self._options.threads, progress)
        candidates = {name: self._candidates(name, divergences[name]) for name in shapes}
        return size_budget.allocate(candidates, self._options.size - least) | fixed

    def edits(self, formats: Mapping[str, Format]) -> dict[str, Any]:
        """The arguments for `rewrite`."""
        architecture = self._source.metadata.text("general.architecture")
        metadata = (self._options.mix or self._nearest_mix(formats)).metadata | self._imatrix_metadata()
        return {"metadata": metadata, "tensors": self._recoder.recoded(self._changed(formats), architecture)}

    def check_kept(self, recoded: Mapping[str, LazyTensor]) -> None:
        """Check the tensors that are copied unchanged. The encoder checks the others."""
        for name, tensor in self._tensors.items():
            if name not in recoded and not tensor.format.quantized:
                if not np.isfinite(tensor.data.view(FLOAT_TYPES[tensor.format])).all():
                    raise out_of_range(tensor, tensor.format)
                tensor.drop_pages()

    def changes(self, recoded: Mapping[str, LazyTensor]) -> dict[str, TensorChange]:
        before = {name: tensor.format.name for name, tensor in self._tensors.items()}
        return {
            name: TensorChange(tensor.shape, before.get(name, ""), tensor.encoded or "F32", stored_size(tensor))
            for name, tensor in {**self._recoder.tensors, **recoded}.items()
        }

    def _changed(self, formats: Mapping[str, Format]) -> dict[str, Format]:
        return {name: format for name, format in formats.items() if format is not self._tensors[name].format}

    def _candidates(self, name: str, divergence: float) -> dict[Format, tuple[int, float]]:
        alignment = self._source.metadata.integer("general.alignment", 32)
        weights = math.prod(self._shapes[name])
        errors = size_budget.relative_errors(self._recoder, name)
        self._tensors[name].drop_pages()
        return {f: (-(-weights // f.block * f.size // alignment) * alignment, divergence * errors[f]) for f in errors}

    def _overrides(self) -> dict[str, Format]:
        """The first pattern that is found in a tensor's name gives its format."""
        formats: dict[str, Format] = {}
        for pattern, type in self._options.overrides.items():
            if type.upper() not in FORMATS:
                raise UnsupportedError(f"there is no format {type[:40]!r}; choose one of {', '.join(FORMATS)}")
            names = [name for name in filter(_searcher(pattern), self._matrices) if name not in formats]
            if not names:
                raise RequestError(f"the override {pattern[:80]!r} finds no matrix that is left; a dry run lists them")
            formats |= dict.fromkeys(names, FORMATS[type.upper()])
        return formats

    def _check_sources(self, names: Iterable[str]) -> None:
        for tensor in (self._tensors[name] for name in names):
            if tensor.format.quantized and not self._options.requantize:
                raise RequestError(
                    f"{tensor.name} is already {tensor.format}, and quantizing twice adds errors;"
                    " start from a file of floats, or pass --requantize to `puna quantize`"
                )

    def _check_imatrix(self, imatrix: imatrix_file.Imatrix) -> None:
        missing = [name for name in self._matrices if imatrix.importance(name, self._shapes[name]) is None]
        if len(missing) == len(self._matrices):
            raise RequestError("the importance matrix has none of this model's tensors; make one from this model")
        if inner := [name for name in missing if mixes.role_of(name) not in ("head", "embedding")]:
            log.warning("the importance matrix lacks %d tensors, such as %s", len(inner), inner[0])

    def _imatrix_metadata(self) -> dict[str, Any]:
        """None removes what the source said of an earlier one."""
        imatrix = self._recoder.imatrix
        path = self._options.imatrix
        if not (imatrix and path):
            return dict.fromkeys(_IMATRIX_KEYS)
        name = path.name.encode(errors="replace").decode()
        values = name, next(iter(imatrix.datasets), None), len(imatrix.entries), imatrix.chunk_count or None
        return dict(zip(_IMATRIX_KEYS, values))

    def _nearest_mix(self, formats: Mapping[str, Format]) -> Mix:
        """A file must name a mix, so it names one whose main format is the one that holds most of its weights."""
        weights = Counter[Format]()
        for name, format in formats.items():
            weights[format] += math.prod(self._shapes[name])
        return max(mixes.MIXES.values(), key=lambda mix: weights[mix.main])


def _searcher(pattern: str) -> Callable[[str], object]:
    try:
        return re.compile(pattern).search
    except (re.error, RecursionError, OverflowError) as error:
        raise RequestError(f"the override {pattern[:80]!r} is not a regular expression: {error}") from error


def _untrimmed(tensor: gguf.Tensor, source: gguf.ModelFile) -> gguf.Tensor:
    """Some of Ollama's embedding tables are read without their spare rows, which must stay to identify such files."""
    stored = source.stored_tensors.get(tensor.name)
    return stored if stored and (stored.mapping, stored.offset) == (tensor.mapping, tensor.offset) else tensor
