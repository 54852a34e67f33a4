"""Operations on one row at a time."""

from functools import partial

import numpy as np

from puna.backends.cases.rig import DISTINCT_ROWS, Case, Rig
from puna.graph import ops
from puna.graph.value import FUNCTIONS, RowKind, Value, apply, constant, derive


def _function(rig: Rig, name: str) -> Value:
    others = [rig.input(1)] if name in ("add", "sub", "mul", "div", "max", "min") else []
    return apply(name, rig.input(rig.size(83, 4096), 4), *others) * constant(rig.normal(rig.size(83, 4096)))


def _norm(rig: Rig, groups: int, centred: bool) -> Value:
    return derive(ops.Norm(rig.size(83, 4096 // groups), 1e-5, centred), rig.input(rig.size(83 * groups, 4096)) + 0.5)


def _choices(rig: Rig) -> tuple[Value, Value]:
    scores = rig.rows(np.round(rig.normal(DISTINCT_ROWS, rig.size(21, 128)) * 2) + 0)  # with ties
    return scores, derive(ops.TopK(), scores, width=rig.size(5, 8))


def _angles(rig: Rig, several_axes: bool = False) -> Value:
    frequencies = np.geomspace(1000, 1e-4, rig.size(19, 64), dtype=np.float32)
    axes = rig.rng.integers(3, size=len(frequencies), dtype=np.int32) if several_axes else None
    return Value(ops.RopeAngles(frequencies, 1.25, axes), (), 2 * len(frequencies), RowKind.TOKENS)


def _input_embeddings(rig: Rig, others: bool) -> Value:
    width = rig.size(83, 4096)
    rig.layout.input_embedding_width = width + 9
    return Value(ops.InputEmbeddings(5), (rig.input(width),) if others else (), width, RowKind.TOKENS) + 1


def _rotate(rig: Rig, interleaved: bool) -> Value:
    return derive(ops.ApplyRope(rig.size(45, 128), interleaved), rig.input(rig.size(3 * 45, 4096)), _angles(rig))


CASES = [
    *(Case("Elementwise", name, partial(_function, name=name)) for name in FUNCTIONS),
    Case("Columns", "a range", lambda rig: rig.input(83).split(5, 78)[1] * 2, 0),
    Case("Columns", "scattered", lambda rig: rig.input(90).split(30, 60, groups=5)[1], 0),
    Case("Concat", "", lambda rig: derive(ops.Concat(), rig.input(5), rig.input(38), width=43), 0),
    Case("Norm", "root mean square", partial(_norm, groups=1, centred=False)),
    Case("Norm", "in groups", partial(_norm, groups=4, centred=False)),
    Case("Norm", "centred", partial(_norm, groups=1, centred=True)),
    Case("Softmax", "", lambda rig: derive(ops.Softmax(), rig.input(rig.size(21, 128), 5))),
    Case("TopK", "", lambda rig: _choices(rig)[1], 0),
    Case("Gather", "", lambda rig: derive(ops.Gather(), *_choices(rig), width=rig.size(5, 8)), 0),
    Case(
        "Gather",
        "wide parts",
        lambda rig: derive(ops.Gather(), constant(rig.normal(128, 83)), _choices(rig)[1], width=rig.size(5, 8) * 83),
        0,
    ),
    Case(
        "WeightedSum",
        "",
        lambda rig: derive(
            ops.WeightedSum(), rig.input(3 * rig.size(83, 4096)), rig.input(3), width=rig.size(83, 4096)
        ),
    ),
    Case("RopeAngles", "", _angles),
    Case("RopeAngles", "several axes", partial(_angles, several_axes=True)),
    Case("InputEmbeddings", "or another row", partial(_input_embeddings, others=True), 0),
    Case("InputEmbeddings", "or zeros", partial(_input_embeddings, others=False), 0),
    Case("PositionLookup", "", lambda rig: Value(ops.PositionLookup(rig.normal(9), 7, 1), (), 1, RowKind.TOKENS), 0),
    Case("ApplyRope", "interleaved", partial(_rotate, interleaved=True)),
    Case("ApplyRope", "halves", partial(_rotate, interleaved=False)),
    Case("SelectOutputs", "", lambda rig: Value(ops.SelectOutputs(), (rig.input(83),), 83, RowKind.OUTPUTS), 0),
]
