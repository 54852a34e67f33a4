"""Cases for the row kernels."""

from functools import partial

import numpy as np

from puna.backends.cases.harness import DISTINCT_ROWS, Case, CaseBuilder
from puna.graph import ops
from puna.graph.value import FUNCTIONS, RowKind, Value, apply, constant, derive


def _function(builder: CaseBuilder, name: str) -> Value:
    others = [builder.input(1)] if name in ("add", "sub", "mul", "div", "max", "min") else []
    return apply(name, builder.input(builder.size(83, 4096), 4), *others) * constant(
        builder.normal(builder.size(83, 4096))
    )


def _norm(builder: CaseBuilder, groups: int, centred: bool) -> Value:
    return derive(
        ops.Norm(builder.size(83, 4096 // groups), 1e-5, centred), builder.input(builder.size(83 * groups, 4096)) + 0.5
    )


def _hadamard(builder: CaseBuilder, size: int) -> Value:
    return derive(ops.Hadamard(size), builder.input(builder.size(3 * size, 4096)))


def _choices(builder: CaseBuilder) -> tuple[Value, Value]:
    scores = builder.rows(np.round(builder.normal(DISTINCT_ROWS, builder.size(21, 128)) * 2) + 0)  # with ties
    return scores, derive(ops.TopK(), scores, width=builder.size(5, 8))


def _angles(builder: CaseBuilder, several_axes: bool = False) -> Value:
    frequencies = np.geomspace(1000, 1e-4, builder.size(19, 64), dtype=np.float32)
    axes = builder.rng.integers(3, size=len(frequencies), dtype=np.int32) if several_axes else None
    return Value(ops.RopeAngles(frequencies, 1.25, axes), (), 2 * len(frequencies), RowKind.TOKENS)


def _input_embeddings(builder: CaseBuilder, others: bool) -> Value:
    width = builder.size(83, 4096)
    builder.layout.input_embedding_width = width + 9
    return Value(ops.InputEmbeddings(5), (builder.input(width),) if others else (), width, RowKind.TOKENS) + 1


def _rotate(builder: CaseBuilder, interleaved: bool) -> Value:
    return derive(
        ops.ApplyRope(builder.size(45, 128), interleaved), builder.input(builder.size(3 * 45, 4096)), _angles(builder)
    )


CASES = [
    *(Case("Elementwise", name, partial(_function, name=name)) for name in FUNCTIONS),
    Case("Columns", "a range", lambda builder: builder.input(83).split(5, 78)[1] * 2, 0),
    Case("Columns", "scattered", lambda builder: builder.input(90).split(30, 60, groups=5)[1], 0),
    Case("Concat", "", lambda builder: derive(ops.Concat(), builder.input(5), builder.input(38), width=43), 0),
    Case("Norm", "root mean square", partial(_norm, groups=1, centred=False)),
    Case("Norm", "in groups", partial(_norm, groups=4, centred=False)),
    Case("Norm", "centred", partial(_norm, groups=1, centred=True)),
    *(Case("Hadamard", f"blocks of {size}", partial(_hadamard, size=size)) for size in (32, 256)),
    Case("Softmax", "", lambda builder: derive(ops.Softmax(), builder.input(builder.size(21, 128), 5))),
    Case("TopK", "", lambda builder: _choices(builder)[1], 0),
    Case("Gather", "", lambda builder: derive(ops.Gather(), *_choices(builder), width=builder.size(5, 8)), 0),
    Case(
        "Gather",
        "wide parts",
        lambda builder: derive(
            ops.Gather(), constant(builder.normal(128, 83)), _choices(builder)[1], width=builder.size(5, 8) * 83
        ),
        0,
    ),
    Case(
        "WeightedSum",
        "",
        lambda builder: derive(
            ops.WeightedSum(), builder.input(3 * builder.size(83, 4096)), builder.input(3), width=builder.size(83, 4096)
        ),
    ),
    Case("RopeAngles", "", _angles),
    Case("RopeAngles", "several axes", partial(_angles, several_axes=True)),
    Case("InputEmbeddings", "or another row", partial(_input_embeddings, others=True), 0),
    Case("InputEmbeddings", "or zeros", partial(_input_embeddings, others=False), 0),
    Case(
        "PositionLookup",
        "",
        lambda builder: Value(ops.PositionLookup(builder.normal(9), 7, 1), (), 1, RowKind.TOKENS),
        0,
    ),
    Case("ApplyRope", "interleaved", partial(_rotate, interleaved=True)),
    Case("ApplyRope", "halves", partial(_rotate, interleaved=False)),
    Case("SelectOutputs", "", lambda builder: Value(ops.SelectOutputs(), (builder.input(83),), 83, RowKind.OUTPUTS), 0),
]
