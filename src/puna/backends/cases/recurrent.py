"""Operations with a state of fixed size."""

from functools import partial

from puna.backends.cases.rig import Case, Rig
from puna.graph.recurrent import Convolve, Recur
from puna.graph.value import Value, apply, derive


def _convolve(rig: Rig) -> Value:
    width = rig.size(7 * 41, 8192)
    return derive(Convolve(rig.normal(4, width), rig.layout.add_to_slot(3 * width)), rig.input(width))


def _recur(rig: Rig, delta: bool) -> Value:
    heads, key_width, value_width = rig.size(4, 32), rig.size(13, 128), rig.size(80 if delta else 6, 128)
    q, k = (rig.input(heads // 2 * key_width, key_width**-0.5) for _ in range(2))
    decays, strengths = (apply("sigmoid", rig.input(heads) + shift) for shift in (2, 0))
    op = Recur(key_width, delta, rig.layout.add_to_slot(heads * key_width * value_width))
    v = rig.input(heads * value_width)
    return derive(op, q, k, v, decays, strengths, width=v.width)


CASES = [
    Case("Convolve", "", _convolve),
    Case("Recur", "plain", partial(_recur, delta=False)),
    Case("Recur", "delta rule", partial(_recur, delta=True)),
]
