"""Operations that read a weight, in every format."""

from functools import partial

from puna.backends.cases.rig import Case, Rig
from puna.graph import ops
from puna.graph.value import RowKind, Value, derive
from puna.quant import FORMATS, Format


def _depth(rig: Rig, format: Format, least: int = 0) -> int:
    return rig.size(least + (3 * format.block if format.quantized else 37), 4096)


def _embed(rig: Rig, format: Format) -> Value:
    return Value(ops.Embed(rig.weight(format, 45, _depth(rig, format)), "id"), (), _depth(rig, format), RowKind.TOKENS)


def _matmul(rig: Rig, format: Format) -> Value:
    rows = rig.size(75, (256 << 20) * format.block // format.size // 4096)
    weight = rig.weight(format, rows, _depth(rig, format, least=512))  # so that it is taken in several spans
    rig.multiplies = weight.shape[0] * weight.shape[1]
    return derive(ops.MatMul(weight), rig.exact_input(weight.shape[1]), width=weight.shape[0])


def _experts(rig: Rig, format: Format, parts: int = 1) -> Value:
    weight = rig.weight(format, rig.size(5, 128), rig.size(41, 768), _depth(rig, format))
    used = rig.size(3, 8)
    choices = derive(ops.TopK(), rig.input(weight.shape[0]), width=used)
    rig.multiplies = used * weight.shape[1] * weight.shape[2]
    x = rig.exact_input(weight.shape[2] * (used if parts > 1 else 1))
    return derive(ops.ExpertMatMul(weight), x, choices, width=used * weight.shape[1])


CASES = [
    *(Case("Embed", name, partial(_embed, format=format), 0) for name, format in FORMATS.items()),
    *(Case("MatMul", name, partial(_matmul, format=format)) for name, format in FORMATS.items()),
    *(Case("ExpertMatMul", name, partial(_experts, format=format)) for name, format in FORMATS.items()),
    *(
        Case("ExpertMatMul", f"{name}, an input each", partial(_experts, format=FORMATS[name], parts=2))
        for name in ("F16", "Q4_K")
    ),
]
