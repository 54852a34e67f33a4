"""The causal convolution of recurrent layers, which the CPU and the GPU share."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from puna.backends.shared.calls import Matrix
from puna.graph.step import NONE
from puna.kernels.ir import F32
from puna.kernels.language import fma, loop, when, zeros
from puna.kernels.values import Pointer, Record, Value, Var


def rows_of(run: Record) -> Iterator[Value]:
    return loop(run.first, run.first + run.length)


class ConvColumns(NamedTuple):
    """A depthwise convolution over `lanes` channels, from channel `at` on."""

    taps: Matrix
    width: int
    at: Value
    lanes: int
    earlier: list[Var]  # the inputs before the run, oldest first

    def run(
        self, out: Matrix, x: Matrix, run: Record, token: Callable[[Value], Record], saved: Callable[[Value], Pointer]
    ) -> None:
        """Convolve a run token by token. `saved` maps a state slot to the layer's part of it."""
        taps, width, at, lanes, earlier = self
        for row in rows_of(run):
            window = [*(old.get() for old in earlier), x[row].load(at, lanes)]
            result = zeros(F32 * lanes)
            for i, value in enumerate(window):
                result = fma(value, taps[i].load(at, lanes), result)
            out[row][at] = result
            for old, value in zip(earlier, window[1:]):
                old.set(value)
            with when(token(row).save != NONE):
                for i, old in enumerate(earlier):
                    saved(token(row).save)[i * width + at] = old
