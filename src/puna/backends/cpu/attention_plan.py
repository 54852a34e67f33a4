"""Cut a step's attention into items of work, each some tokens of one run and some blocks of their keys."""

from typing import Any, NamedTuple

import numpy as np

from puna.backends.cpu.calls import buffer
from puna.backends.cpu.lowering import CpuLowering
from puna.backends.cpu.program import ONCE
from puna.backends.cpu.target import Target
from puna.backends.shared.calls import kernel
from puna.backends.shared.sight import seen_keys
from puna.graph.layout import PAGE
from puna.graph.ops import AttentionMask
from puna.kernels.ir import I32, I64
from puna.kernels.language import loop, minimum, select
from puna.kernels.values import Pointer, Records, Value, Var

BLOCK = 4 * PAGE
SPARE_PARTIALS = 1024  # beyond one for each token
_SPLIT_TOKENS = 16  # runs up to this long get an item for each block, while there are spare partials

# The nth token's result goes to partial `partial + n * apart`.
_ITEM = np.dtype([(name, "i8") for name in ("run", "row", "tokens", "block", "end_block", "partial", "apart")])
# The keys that a token sees, and its partials.
_SIGHT = np.dtype([(name, "i8") for name in ("index", "first", "end", "partial", "partials")])


class Plan(NamedTuple):
    items: Any
    sights: Any
    length: Any  # the number of items

    @classmethod
    def of(cls, to: CpuLowering, attention_mask: AttentionMask, together: int) -> "Plan":
        """An item has up to `together` tokens. Layers that agree on both arguments share a plan."""
        step = to.step

        def make() -> Plan:
            items = buffer(1, step.capacity + SPARE_PARTIALS, _ITEM)
            sights = buffer(1, step.capacity, _SIGHT)
            plan = cls(items, sights, np.zeros(1, np.int64))
            to.schedule.spread(ONCE, _plan(plan, step.tokens, step.runs, step.run_count, together, sees=attention_mask))
            return plan

        return to.once((attention_mask, together), make)


@kernel
def _plan(
    target: Target,
    tile: Value,
    plan: Plan,
    tokens: Records,
    runs: Records,
    count: Pointer,
    together: Value,
    *,
    sees: AttentionMask,
) -> None:
    listed = Var(0)
    used = Var(0)
    spare = Var(SPARE_PARTIALS)
    seen = plan.sights.records()
    for r in loop(count[0]):
        first = runs[r].first.to(I64)
        length = runs[r].length.to(I64)
        for row in loop(first, first + length):
            sight = tokens[row].index, *seen_keys(sees, tokens[row], runs[r], row.to(I32))
            seen[row].index, seen[row].first, seen[row].end = (number.to(I64) for number in sight)
        for row in loop(first, first + length, together):
            size = minimum(together, first + length - row)
            block = seen[row].first // BLOCK
            end_block = (seen[row + size - 1].end + BLOCK - 1) // BLOCK
            split = (length <= _SPLIT_TOKENS) & (size * (end_block - block - 1) <= spare)
            parts = select(split, end_block - block, 1)
            for part in loop(parts):
                item = plan.items.records()[listed + part]
                item.run = r
                item.row = row
                item.tokens = size
                item.partial = used + part
                item.apart = parts
                item.block = block + part
                item.end_block = select(split, block + part + 1, end_block)
            for n in loop(size):
                seen[row + n].partial = used + n * parts
                seen[row + n].partials = parts
            listed += parts
            used += size * parts
            spare -= size * (parts - 1)
    plan.length[0] = listed
