"""Measures how much a model's output suffers from each group of its matrices being coarse.

The error of a matrix's own product says little of that, since what follows may shrink it or blow it up. So the model
reads a short text once for each group, with only that group quantized. Matrices of one kind in neighbouring layers
form a group, which keeps the number of readings the same for models of any depth.
"""

import hashlib
import logging
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np

from puna import gguf
from puna.backends.cpu.weight_cache import WeightCache
from puna.engine.loading import load_scheduler, open_backend
from puna.engine.prepared_model import prepare
from puna.engine.runs import Run
from puna.errors import ModelFileError, ResourceError
from puna.files import home, replacing
from puna.gguf.writer import Progress
from puna.models.trace import ENCODER
from puna.nn import Task
from puna.options.loading import Settings
from puna.quant import Format
from puna.text import Tokenizer
from puna.workshop.logprobs import log_softmax
from puna.workshop.quantize.encoders import Floats
from puna.workshop.quantize.mixes import layer_of
from puna.workshop.quantize.tensors import Recoder
from puna.workshop.text_chunks import tokenized

log = logging.getLogger("puna")

_VERSION = 1  # of the method, and so of what is kept on disk
_INNER_BANDS = 4  # of layers, between the first layer and the last
_TOKENS = 256
_TEXT = """\
Glass is made by melting sand with soda and lime at about 1,500 degrees. Roman workshops shipped it in rough lumps, \
and local craftsmen reheated these to blow cups and bottles. Windows stayed small until the seventeenth century, \
because nobody could pour a large sheet that was flat enough to see through.

"You're late again," said Mara, without looking up. "Did the train break down, or did you?"
He hung his wet coat on the door and thought about lying. "Both, a little."

def longest_word(lines):
    words = [word.strip(".,") for line in lines for word in line.split()]
    return max(words, key=len, default=None)

Question: A tank holds 240 litres and loses 15 litres an hour. When is it a quarter full?
Answer: It must lose 180 litres, and 180 / 15 = 12, so after twelve hours.

Le musée est fermé le lundi, mais le jardin reste ouvert toute l'année. The court held that a tenant who pays on \
time cannot be evicted without written notice, whatever the contract says about inspections, repairs or pets."""


def measure(
    file: gguf.ModelFile, recoder: Recoder, probes: Mapping[str, Format], threads: int | None, progress: Progress | None
) -> dict[str, float]:
    """For each of these tensors, its share of the KL divergence that its group causes in these formats."""
    reader = _Reader(file, threads)
    record = _Record(file, recoder)
    groups = _groups([name for name in probes if reader.is_heard(name)])
    for done, names in enumerate(groups):
        if (key := " ".join(names)) not in record.found:
            coarse = {
                n: replace(file.tensors[n], format=probes[n], data=recoder.encode(n, probes[n]), mapping=None)
                for n in names
            }
            record.add(key, reader.divergence(coarse))
        if progress:
            progress(done + 1, len(groups))
    harms = {name: record.found[" ".join(names)] / len(names) for names in groups for name in names}
    if probes and not harms:
        log.warning("this model's output cannot be measured, so all its weights are taken to count alike")
    sizes = {name: math.prod(file.tensors[name].shape) for name in probes}
    usual = statistics.median([harms[name] / sizes[name] for name in harms] or [1])
    return {name: harms.get(name, usual * sizes[name]) for name in probes}


def _groups(names: list[str]) -> list[list[str]]:
    last = max(map(layer_of, names), default=0)
    groups = defaultdict(list)
    for name in names:
        layer = layer_of(name)
        band = -1 if layer < 1 else (layer - 1) * _INNER_BANDS // max(last - 1, 1) if layer < last else _INNER_BANDS
        groups[re.sub(r"\d+", "", name, count=1), band].append(name)
    return list(groups.values())


class _Reader:
    def __init__(self, file: gguf.ModelFile, threads: int | None) -> None:
        self._file = file
        self._settings = Settings(threads=threads, device="cpu", speculate=False)
        model = prepare(file, None, self._settings).models[0]
        self._predicts = model.task is Task.GENERATE and ENCODER not in model.programs
        self._layers = model.config.depth
        self._settings = msgspec.structs.replace(self._settings, context=min(_TOKENS, model.config.context))

    def is_heard(self, name: str) -> bool:
        """Whether a tensor has a part in the logits of a text. Those of a drafting head have none."""
        return self._predicts and layer_of(name) < self._layers

    def divergence(self, tensors: Mapping[str, gguf.Tensor]) -> float:
        base = self._base
        found = float((np.exp(base) * (base - self._read(tensors))).sum(1).mean())
        if not math.isfinite(found):
            raise ModelFileError(f"{self._file.path} gives logits that are not finite; get the model's weights again")
        return max(found, 1e-9)

    @cached_property
    def _base(self) -> Floats:
        return self._read({})

    @cached_property
    def _tokens(self) -> list[int]:
        return tokenized(Tokenizer(self._file.metadata), _TEXT)[: self._settings.context].tolist()

    def _read(self, tensors: Mapping[str, gguf.Tensor]) -> Floats:
        """Log-probabilities, with some tensors replaced. The weights stay in their file."""
        prepared = prepare(replace(self._file, tensors={**self._file.tensors, **tensors}), None, self._settings)
        prepared = replace(prepared, plan=replace(prepared.plan, mapped=False))  # which would warn at each reading
        runner = load_scheduler(prepared, open_backend(self._settings, WeightCache())).runner
        sequence = runner.kv_cache.empty()
        count = len(self._tokens)
        runner.kv_cache.reserve(sequence, count)
        return log_softmax(runner.run([Run(sequence, self._tokens, 0, count, range(count))]).values[:count])


class _Record:
    """What has been measured of one file with one importance matrix, so that another size costs no second measuring."""

    def __init__(self, file: gguf.ModelFile, recoder: Recoder) -> None:
        state = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in file.paths]
        digest = hashlib.sha256(ascii((_VERSION, state)).encode())
        for entry in recoder.imatrix.entries.values() if recoder.imatrix else ():
            digest.update(entry.sums.tobytes())
        self._path: Path = home() / "sensitivity" / f"{digest.hexdigest()[:32]}.json"
        self.found: dict[str, float] = {}
        with suppress(OSError, msgspec.DecodeError):
            self.found = msgspec.json.decode(self._path.read_bytes(), type=dict[str, float])

    def add(self, key: str, divergence: float) -> None:
        self.found[key] = divergence
        with suppress(OSError, ResourceError):  # the job needs no home, and the next one measures again
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._path) as partial:
                partial.write_bytes(msgspec.json.encode(self.found))
