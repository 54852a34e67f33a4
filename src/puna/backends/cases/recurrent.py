"""Operations with a state of fixed size."""

from functools import partial

import numpy as np

from puna.backends.cases.harness import Case, CaseBuilder
from puna.graph.recurrent import CausalConv, recur
from puna.graph.value import Value, apply, constant, derive


def _causal_conv(builder: CaseBuilder) -> Value:
    width = builder.size(7 * 41, 8192)
    return derive(CausalConv(builder.normal(4, width), builder.layout.add_to_slot(3 * width)), builder.input(width))


def _linear_recurrence(
    builder: CaseBuilder, value_width: int, delta: bool = False, by_key: bool = False, erases: bool = False
) -> Value:
    heads = builder.size(4, 32)
    key_width = builder.size(13, 128)
    value_width = builder.size(value_width, 128)
    q, k = (builder.input(heads // 2 * key_width, key_width**-0.5) for _ in range(2))
    decays = apply("sigmoid", builder.input(heads * key_width if by_key else heads) + 2)
    strengths = apply("sigmoid", builder.input(heads))
    v = builder.input(heads * value_width)
    erasing = (k, k * apply("sigmoid", builder.input(k.width)) * -0.5) if erases else ()
    return recur(builder.layout, key_width, q, k, v, decays, strengths, *erasing, delta=delta)


def _recur_with_rates(builder: CaseBuilder) -> Value:
    heads = builder.size(3, 128)
    key_width = builder.size(13, 16)
    value_width = builder.size(80, 64)
    q = builder.input(key_width)
    k = builder.input(key_width)
    v = builder.input(heads * value_width)
    steps = apply("sigmoid", builder.input(v.width))
    rates = -np.exp(builder.normal(heads, key_width, value_width))
    return recur(builder.layout, key_width, q, k, v, steps, constant(builder.normal(heads)), rates=rates)


CASES = [
    Case("CausalConv", "", _causal_conv),
    Case("LinearRecurrence", "plain", partial(_linear_recurrence, value_width=6)),
    Case("LinearRecurrence", "delta rule", partial(_linear_recurrence, value_width=80, delta=True)),
    Case(
        "LinearRecurrence",
        "delta rule, decay by key",
        partial(_linear_recurrence, value_width=24, delta=True, by_key=True),
    ),
    Case(
        "LinearRecurrence",
        "erasing, decay by key",
        partial(_linear_recurrence, value_width=24, by_key=True, erases=True),
    ),
    Case("LinearRecurrence", "decay by element", _recur_with_rates),
]
