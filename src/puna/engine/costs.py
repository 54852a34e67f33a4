"""What a step costs: estimated from the model's graph to bound its time, and measured to size drafts."""

import math
from bisect import bisect_right
from collections import Counter
from itertools import accumulate

from puna.graph import ops
from puna.graph.build import Graph
from puna.graph.value import RowKind, Value

# The time of a multiply-add, against one in a quantized GEMM. Decode attention waits for memory.
_FLOAT_GEMM = 2
_PREFILL_ATTENTION = 3
_DECODE_ATTENTION = 6
# A model with fewer multiply-adds to a token than SmolLM2 135M is so quick that its steps may hold more.
_LEAST_UNIT = 1e8
_KNOTS = (1, 2, 4, 8, 16, 32, 64, 128, 1024)  # rows in a step


class Costs:
    """Estimates, in tokens: one is the prefill of a token at the start of a text."""

    def __init__(self, graph: Graph | None) -> None:
        values = graph.values if graph else []
        products = [(value.rows, *_product(value)) for value in values]
        unit = max(_LEAST_UNIT, sum(size for rows, size, _ in products if rows is RowKind.TOKENS))
        self._token = sum(size * slowness for rows, size, slowness in products if rows is RowKind.TOKENS) / unit
        self._output = sum(size * slowness for rows, size, slowness in products if rows is RowKind.OUTPUTS) / unit
        self._keys: dict[int | None, float] = {}  # the cost of a key, for the layers with each window
        for window, size in _attention(values).items():
            self._keys[window] = size / unit

    def decode(self, depth: int) -> float:
        """Of one token that follows `depth` others, and of its logits."""
        return self._token + self._output + _DECODE_ATTENTION * self._attention(depth)

    def prefill(self, start: int, count: int, outputs: int = 0) -> float:
        """Of `count` tokens from index `start` on, `outputs` of which need logits."""
        each = self._token + _PREFILL_ATTENTION * self._attention(start + count // 2)
        return count * each + outputs * self._output

    def _attention(self, depth: int) -> float:
        return sum(cost * min(depth, window or depth) for window, cost in self._keys.items())


def _product(value: Value) -> tuple[int, int]:
    """The multiply-adds of one row of a matrix product, and how slow each is."""
    if not isinstance(value.op, ops.MatMul | ops.ExpertMatMul):
        return 0, 0
    weight = value.op.weight
    return value.width * weight.shape[-1], 1 if weight.format.quantized else _FLOAT_GEMM


def _attention(values: list[Value]) -> Counter[int | None]:
    """The multiply-adds of one query and one key, in all the layers with each window."""
    sizes = Counter[int | None]()
    for value in values:
        if isinstance(value.op, ops.Attention) and value.op.attention_mask.keys == "earlier":
            head = value.op.region.head
            sizes[value.op.attention_mask.window] += (
                value.width // head.value_width * (head.key_width + head.value_width)
            )
    return sizes


class CostCurve:
    """The seconds that a step takes for its number of rows, learnt from the steps that have run.

    Its logarithm is a level, which follows the depth and the machine's load, plus a shape that is linear between knots.
    """

    def __init__(self) -> None:
        self._level: float | None = None
        self._shape = [math.log(0.88 + 0.12 * rows) for rows in _KNOTS]

    @property
    def known(self) -> bool:
        return self._level is not None

    def __call__(self, rows: int) -> float:
        knot, share = self._place(rows)
        return math.exp((self._level or 0) + self._shape[knot] * (1 - share) + self._shape[knot + 1] * share)

    def observe(self, rows: int, seconds: float) -> None:
        error = math.log(max(seconds, 1e-9) / self(rows))
        knot, share = self._place(rows)
        if self._level is None:
            self._level = error
            return
        error = max(-0.4, min(0.4, error))  # one stalled step must not teach much
        self._level += 0.2 * error
        self._shape[knot] += 0.3 * error * (1 - share)
        self._shape[knot + 1] += 0.3 * error * share
        # More rows never take less time, so sizes that have not run lately follow those that have.
        nearest = knot + round(share)
        self._shape[: nearest + 1] = reversed([*accumulate(self._shape[nearest::-1], min)])
        self._shape[nearest:] = accumulate(self._shape[nearest:], max)

    def _place(self, rows: int) -> tuple[int, float]:
        knot = min(bisect_right(_KNOTS, rows), len(_KNOTS) - 1) - 1
        return knot, math.log(rows / _KNOTS[knot]) / math.log(_KNOTS[knot + 1] / _KNOTS[knot])
