"""Operations that read a weight, in every format."""

from functools import partial

from puna.backends.cases.harness import Case, CaseBuilder
from puna.graph import ops
from puna.graph.value import RowKind, Value, derive
from puna.quant import FORMATS, Format


def _depth(builder: CaseBuilder, format: Format, least: int = 0) -> int:
    return builder.size(least + (3 * format.block if format.quantized else 37), 4096)


def _embed(builder: CaseBuilder, format: Format) -> Value:
    return Value(
        ops.Embed(builder.weight(format, 45, _depth(builder, format)), "id"),
        (),
        _depth(builder, format),
        RowKind.TOKENS,
    )


def _matmul(builder: CaseBuilder, format: Format) -> Value:
    rows = builder.size(75, (256 << 20) * format.block // format.size // 4096)
    weight = builder.weight(format, rows, _depth(builder, format, least=512))  # so that it is taken in several spans
    builder.multiplies = weight.shape[0] * weight.shape[1]
    return derive(ops.MatMul(weight), builder.exact_input(weight.shape[1]), width=weight.shape[0])


def _experts(builder: CaseBuilder, format: Format, parts: int = 1) -> Value:
    weight = builder.weight(format, builder.size(5, 128), builder.size(41, 768), _depth(builder, format))
    used = builder.size(3, 8)
    choices = derive(ops.TopK(), builder.input(weight.shape[0]), width=used)
    builder.multiplies = used * weight.shape[1] * weight.shape[2]
    x = builder.exact_input(weight.shape[2] * (used if parts > 1 else 1))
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
