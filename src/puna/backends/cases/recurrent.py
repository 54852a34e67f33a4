"""Operations with a state of fixed size."""

from functools import partial

import numpy as np

from puna.backends.cases.rig import Case, Rig
from puna.graph.recurrent import CausalConv, recur
from puna.graph.value import Value, apply, constant, derive


def _convolve(rig: Rig) -> Value:
    width = rig.size(7 * 41, 8192)
    return derive(CausalConv(rig.normal(4, width), rig.layout.add_to_slot(3 * width)), rig.input(width))


def _recur(rig: Rig, value_width: int, delta: bool = False, by_key: bool = False, erases: bool = False) -> Value:
    heads = rig.size(4, 32)
    key_width = rig.size(13, 128)
    value_width = rig.size(value_width, 128)
    q, k = (rig.input(heads // 2 * key_width, key_width**-0.5) for _ in range(2))
    decays = apply("sigmoid", rig.input(heads * key_width if by_key else heads) + 2)
    strengths = apply("sigmoid", rig.input(heads))
    v = rig.input(heads * value_width)
    erasing = (k, k * apply("sigmoid", rig.input(k.width)) * -0.5) if erases else ()
    return recur(rig.layout, key_width, q, k, v, decays, strengths, *erasing, delta=delta)


def _recur_with_rates(rig: Rig) -> Value:
    heads = rig.size(3, 128)
    key_width = rig.size(13, 16)
    value_width = rig.size(80, 64)
    q = rig.input(key_width)
    k = rig.input(key_width)
    v = rig.input(heads * value_width)
    steps = apply("sigmoid", rig.input(v.width))
    rates = -np.exp(rig.normal(heads, key_width, value_width))
    return recur(rig.layout, key_width, q, k, v, steps, constant(rig.normal(heads)), rates=rates)


CASES = [
    Case("CausalConv", "", _convolve),
    Case("LinearRecurrence", "plain", partial(_recur, value_width=6)),
    Case("LinearRecurrence", "delta rule", partial(_recur, value_width=80, delta=True)),
    Case("LinearRecurrence", "delta rule, decay by key", partial(_recur, value_width=24, delta=True, by_key=True)),
    Case("LinearRecurrence", "erasing, decay by key", partial(_recur, value_width=24, by_key=True, erases=True)),
    Case("LinearRecurrence", "decay by element", _recur_with_rates),
]
