"""Importance matrices: what each weight is multiplied by, measured on a text."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from puna.api.encoding import Floats
from puna.api.loading import Name, Progress
from puna.api.model import Model, runtime_of
from puna.errors import ModelFileError
from puna.files import check_output
from puna.gguf import imatrix_file
from puna.gguf.adapters import EMBEDDINGS, HEAD
from puna.gguf.imatrix_file import Entry, Imatrix
from puna.graph.build import tensors_of
from puna.graph.value import Constant, RowKind, Value
from puna.text.encoder import well_formed
from puna.validation import Flag, Positive, check_callback, check_each, check_path, checked
from puna.workshop import text_chunks
from puna.workshop.inference import opened

_CONTEXT = 512  # as in llama.cpp


def imatrix(
    model: Name | Model,
    text: str,
    out: Name,
    *,
    context: int | None = None,
    chunks: int | None = None,
    with_head: bool = False,
    parse_special: bool = False,
    dataset: str = "",
    progress: Progress | None = None,
    **settings: Any,
) -> Imatrix:
    """Read a text in at most `chunks` chunks of `context` tokens, by default 512, and write llama.cpp's file.

    `with_head` measures the output matrix too. With `parse_special` the text may spell control tokens. `dataset` is
    recorded as the text's name. `progress` is called with chunks done and their total. `settings` are those of `load`.
    """
    check_path(out, "out")
    check_each(str, text=text, dataset=dataset)
    check_each(Flag, with_head=with_head, parse_special=parse_special)
    check_callback(progress)
    context, limit = checked([context, chunks], list[Positive | None], "context or chunks")
    context = context or _CONTEXT
    with opened(model, settings, context) as loaded:
        check_output(Path(out), runtime_of(loaded).paths)
        if parse_special:
            ids = np.array(loaded.tokenize(text, add_special=True, parse_special=True), np.int32)
        else:
            ids = text_chunks.tokenized(loaded.tokenizer, text, limit * context if limit else math.inf)
        opening = loaded.tokenizer.opening
        rows = text_chunks.cut(ids, context, None, limit).tokens
        accumulators = _accumulators(loaded, with_head)
        for done, row in enumerate(rows, 1):
            for own, values in _readings(loaded, accumulators, opening + row[len(opening) :].tolist()):
                for each in own:
                    each.add(values)
            if progress:
                progress(done, len(rows))
    result = Imatrix({each.name: each.entry() for each in accumulators}, [well_formed(dataset)], len(rows), context)
    imatrix_file.write(out, result)
    return result


class _Accumulator:
    """The sums for one matrix product."""

    def __init__(self, product: Value) -> None:
        (weight,) = tensors_of(product)
        self.name = weight.name
        self.product = product
        self._sums = np.zeros((math.prod(weight.shape[:-2]), weight.shape[-1]))
        self._counts = np.zeros(len(self._sums))

    def add(self, values: Mapping[Value, Floats]) -> None:
        x, *chosen = self.product.inputs
        if not chosen:
            self._sums += np.einsum("ij,ij->j", values[x], values[x])
            self._counts += len(values[x])
            return
        choices = chosen[0].op.row if isinstance(chosen[0].op, Constant) else values[chosen[0]]
        choices = np.broadcast_to(choices, (len(values[x]), chosen[0].width))
        squares = np.square(values[x]).reshape(-1, self._sums.shape[1])
        # A row of squares is the input of one choice, or of all its token's choices.
        uses: NDArray[np.float32] = np.zeros((len(self._sums), len(squares)), np.float32)
        uses[choices.astype(int).reshape(len(squares), -1).T, np.arange(len(squares))] = 1
        self._sums += uses @ squares
        self._counts += uses.sum(1)

    def entry(self) -> Entry:
        if not self._sums.max() <= np.finfo(np.float32).max:
            raise ModelFileError(f"the inputs of {self.name} are not finite numbers; the model is damaged")
        return Entry(self._sums.astype(np.float32), self._counts.astype(np.float32))


def _accumulators(model: Model, with_head: bool) -> list[_Accumulator]:
    """An adapter's matrices are not the model's."""
    products = runtime_of(model).unfused.products
    accumulators = [each for each in map(_Accumulator, products) if each.name.endswith(".weight")]
    return [each for each in accumulators if with_head or each.name not in (HEAD, EMBEDDINGS)]


def _readings(
    model: Model, accumulators: list[_Accumulator], tokens: list[int]
) -> Iterator[tuple[list[_Accumulator], dict[Value, Floats]]]:
    """An encoder-decoder model reads the chunk with its encoder, and then again with its decoder."""
    encoder = [each for each in accumulators if each.product.rows is RowKind.SOURCE]
    decoder = [each for each in accumulators if each.product.rows is not RowKind.SOURCE]
    for own in filter(None, (encoder, decoder)):
        inputs = [x for each in own for x in each.product.inputs if x.rows is not RowKind.CONSTANT]
        wanted = list(dict.fromkeys(inputs))
        for rows in runtime_of(model).activations(
            wanted, tokens, source=tokens if encoder and own is decoder else None
        ):
            yield own, dict(zip(wanted, rows))
