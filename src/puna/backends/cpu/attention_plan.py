"""Split a step's attention into work items, each of which is some tokens of one run and some blocks of their keys."""

from typing import Any, NamedTuple

import numpy as np

from puna.backends.cpu.calls import buffer
from puna.backends.cpu.lowering import CpuLowering
from puna.backends.cpu.program import ONCE
from puna.backends.cpu.target import Target
from puna.backends.shared.attention_mask import mask_range
from puna.backends.shared.calls import kernel
from puna.graph.layout import PAGE
from puna.graph.ops import AttentionMask
from puna.kernels.ir import I32, I64
from puna.kernels.language import loop, minimum, select
from puna.kernels.values import Pointer, Records, Value, Var

BLOCK = 4 * PAGE
SPARE_PARTIALS = 1024  # beyond one for each token
_SPLIT_TOKENS = 16  # runs up to this long get an item for each block, as long as spare partials last

# The nth token's result goes to partial `partial + n * partial_stride`.
_ITEM = np.dtype([(name, "i8") for name in ("run", "row", "tokens", "block", "end_block", "partial", "partial_stride")])
# For each token: its index, its mask range, and the first and the number of its partials.
_QUERY = np.dtype([(name, "i8") for name in ("index", "first", "end", "partial", "partials")])


class AttentionPlan(NamedTuple):
    items: Any
    queries: Any
    length: Any  # the number of items

    @classmethod
    def of(cls, to: CpuLowering, attention_mask: AttentionMask, together: int) -> "AttentionPlan":
        """An item has up to `together` tokens. Layers that agree on both arguments share a plan."""
        step = to.step

        def make() -> AttentionPlan:
            items = buffer(1, step.capacity + SPARE_PARTIALS, _ITEM)
            queries = buffer(1, step.capacity, _QUERY)
            plan = cls(items, queries, np.zeros(1, np.int64))
            to.schedule.parallel_for(
                ONCE, _plan(plan, step.tokens, step.runs, step.run_count, together, mask=attention_mask)
            )
            return plan

        return to.once((attention_mask, together), make)


@kernel
def _plan(
    target: Target,
    tile: Value,
    plan: AttentionPlan,
    tokens: Records,
    runs: Records,
    count: Pointer,
    together: Value,
    *,
    mask: AttentionMask,
) -> None:
    listed = Var(0)
    used = Var(0)
    spare = Var(SPARE_PARTIALS)
    queries = plan.queries.records()
    for r in loop(count[0]):
        first = runs[r].first.to(I64)
        length = runs[r].length.to(I64)
        for row in loop(first, first + length):
            fields = tokens[row].index, *mask_range(mask, tokens[row], runs[r], row.to(I32))
            queries[row].index, queries[row].first, queries[row].end = (number.to(I64) for number in fields)
        for row in loop(first, first + length, together):
            size = minimum(together, first + length - row)
            block = queries[row].first // BLOCK
            end_block = (queries[row + size - 1].end + BLOCK - 1) // BLOCK
            split = (length <= _SPLIT_TOKENS) & (size * (end_block - block - 1) <= spare)
            parts = select(split, end_block - block, 1)
            for part in loop(parts):
                item = plan.items.records()[listed + part]
                item.run = r
                item.row = row
                item.tokens = size
                item.partial = used + part
                item.partial_stride = parts
                item.block = block + part
                item.end_block = select(split, block + part + 1, end_block)
            for n in loop(size):
                queries[row + n].partial = used + n * parts
                queries[row + n].partials = parts
            listed += parts
            used += size * parts
            spare -= size * (parts - 1)
    plan.length[0] = listed
