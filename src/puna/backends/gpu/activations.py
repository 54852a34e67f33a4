"""The formats in which GEMV and GEMM read their input. Each is aligned, and padded with zeros."""

from typing import Any, Literal, NamedTuple

from puna.backends.gpu.lowering import GpuLowering
from puna.backends.gpu.packing import SUBBLOCK
from puna.backends.gpu.workgroup import Workgroup, tree_reduce
from puna.backends.shared.calls import Buffer, Matrix, kernel
from puna.kernels.ir import F32, I32, U32
from puna.kernels.language import maximum, minimum, select, when, zeros
from puna.kernels.maths import nearest
from puna.kernels.threads import QUAD, Words, dp4a, four_bytes, two_halves
from puna.kernels.values import Index, Pointer, Value, Var, constant
from puna.quant.format import ONES

_PADDING = 128
_LARGEST_HALF = 2.0**14  # what the largest number of a row becomes

# Codes: 8 bits each, then for each subblock a scale and a word with the sums of its two halves.
# Halves: float16, which a model's activations can overflow, so the row is scaled and its factor follows it.
Form = Literal["codes", "floats", "halves"]


class Activations(NamedTuple):
    rows: Any
    form: Form
    depth: int
    parts: int  # of that depth in a row: one, or one for each chosen expert

    @property
    def padded(self) -> int:
        return -(-self.depth // _PADDING) * _PADDING

    @property
    def part_words(self) -> int:
        words = {
            "codes": self.padded // 4 + 2 * self.padded // SUBBLOCK,
            "floats": self.padded,
            "halves": self.padded // 2,
        }
        return words[self.form]

    def part(self, row: Index, choice: Index) -> Words:
        return self.rows[row] + choice * self.part_words if self.parts > 1 else self.rows[row]

    def terms(self, part: Words) -> Words:
        return part + self.padded // 4

    def factor(self, row: Index) -> Words:
        return self.rows[row].cast(F32) + self.parts * self.part_words

    def numbers(self, x: Pointer, column: Value, count: int) -> list[Value]:
        """Some elements of an input row, at columns that count the padding of each part."""
        part = x + column // self.padded * self.depth
        at = column % self.padded
        if self.depth == self.padded:
            return [part[at + i] for i in range(count)]
        return [select(at + i < self.depth, part[minimum(at + i, self.depth - 1)], 0.0) for i in range(count)]


def _codes(workgroup: Workgroup, row: Value, out: Activations, x: Matrix) -> None:
    for column in workgroup.columns(out.parts * out.padded, SUBBLOCK):
        numbers = out.numbers(x[row], column, SUBBLOCK)
        part = out.part(row, column // out.padded)
        at = column % out.padded
        # As integers, magnitudes order the same way, and a NaN is the largest, so it is not lost.
        largest = tree_reduce(maximum, [number.view(I32) & 0x7FFFFFFF for number in numbers]).view(F32)
        inverse = select(largest > 1e-30, 127 / largest, 0.0)
        codes = [nearest(number * inverse) for number in numbers]
        words = [four_bytes(codes[i : i + 4]) for i in range(0, SUBBLOCK, 4)]
        sums = []
        for first in (0, QUAD):
            part.put(at // 4 + first, words[first : first + QUAD])
            sums.append(zeros(I32))
            for word in words[first : first + QUAD]:
                sums[-1] = dp4a(word, constant(U32, ONES), sums[-1])
        terms = out.terms(part) + at // SUBBLOCK * 2
        terms.cast(F32)[0] = largest * (1 / 127)
        terms.cast(I32)[1] = sums[0] & 0xFFFF | sums[1] << 16


def _floats(workgroup: Workgroup, row: Value, out: Activations, x: Matrix) -> None:
    for column in workgroup.columns(out.parts * out.padded):
        out.rows[row].cast(F32)[column] = out.numbers(x[row], column, 1)[0]


def _halves(workgroup: Workgroup, row: Value, out: Activations, x: Matrix) -> None:
    peak = Var(constant(F32, 1e-30))
    for column in workgroup.strided(out.parts * out.depth):
        peak.set(maximum(abs(x[row][column]), peak))
    # A power of two, so that scaling rounds nothing.
    factor = (workgroup.reduce(maximum, peak).view(U32) & 0x7F800000).view(F32) * (1 / _LARGEST_HALF)
    with when(workgroup.thread == 0):
        out.factor(row)[0] = factor
    inverse = 1 / factor
    for column in workgroup.columns(out.parts * out.padded, 2):
        out.rows[row][column // 2] = two_halves(*(number * inverse for number in out.numbers(x[row], column, 2)))


def prepared(to: GpuLowering, x: Buffer, depth: int, form: Form, sizes: range) -> Activations:
    """The value's first input, converted to `form` in steps whose number of rows is in `sizes`."""
    width = to.value.inputs[0].width

    def make() -> Activations:
        shape = Activations(None, form, depth, width // depth)
        out = shape._replace(rows=to.rows(shape.parts * shape.part_words + QUAD, "u4"))
        function = {"codes": _codes, "floats": _floats, "halves": _halves}[form]
        columnwise = form != "halves" and (shape.parts == 1 or depth == shape.padded)
        to.chain(kernel(function, columnwise)(out, x).only(sizes), width)
        return out

    return to.once((to.value.inputs[0], depth, form, sizes), make)
