"""Turn traced values into a graph that a back end can run: order them, skip unwanted rows and fuse formulas."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from puna.gguf import Tensor
from puna.graph.ops import Attention, SelectOutputs
from puna.graph.value import Elementwise, Formula, RowKind, Value


@dataclass(frozen=True)
class Graph:
    values: list[Value]  # in topological order
    result: Value | None

    @property
    def tensors(self) -> list[Tensor]:
        """The weight matrices that the graph reads. Small weights are constants instead."""
        return [tensor for value in self.values for tensor in tensors_of(value)]


def tensors_of(value: Value) -> list[Tensor]:
    return [field for field in vars(value.op).values() if isinstance(field, Tensor)]


def ordered(roots: Iterable[Value]) -> list[Value]:
    """The roots and all their dependencies, in topological order."""
    done: dict[Value, None] = {}
    stack = list(roots)[::-1]
    while stack:
        missing = [x for x in stack[-1].inputs if x not in done]
        if missing:
            stack += missing[::-1]
        else:
            done[stack.pop()] = None
    return list(done)


def build(result: Value | None, effects: Iterable[Value] = ()) -> Graph:
    """The graph of a result, and of values that are computed only for what they write."""
    roots = [*effects] if result is None else [*effects, result]
    for rewrite in (_detach_source, _select_early, _fuse_maps):
        new = rewrite(ordered(roots), roots)
        roots = [new[root] for root in roots]
    return Graph(ordered(roots), None if result is None else roots[-1])


def bypassed(result: Value, equals: Mapping[Value, Value]) -> Value:
    """`result`, with each key of `equals` replaced by the earlier value that it is known to equal."""
    new: dict[Value, Value] = {}
    for value in ordered([result]):
        inputs = tuple(new[x] for x in value.inputs)
        new[value] = new[equals[value]] if value in equals else replace(value, inputs=inputs)
    return new[result]


def source_stores(result: Value) -> list[Value]:
    """The cross-attention KV cache writes that the decoder reads. A separate graph computes them."""
    return [value.inputs[1] for value in ordered([result]) if _reads_source(value)]


def _reads_source(value: Value) -> bool:
    return isinstance(value.op, Attention) and value.op.attention_mask.keys == "source"


def _detach_source(values: list[Value], roots: list[Value]) -> dict[Value, Value]:
    new: dict[Value, Value] = {}
    for value in values:
        inputs = value.inputs[:1] if _reads_source(value) else value.inputs
        new[value] = replace(value, inputs=tuple(new[x] for x in inputs))
    return new


def _select_early(values: list[Value], roots: list[Value]) -> dict[Value, Value]:
    """After the last operation that mixes tokens, compute only the rows that were asked for."""
    joint = [value for value in values if not value.op.independent and not isinstance(value.op, SelectOutputs)]
    needed_whole = set(ordered(value for value in joint if value.rows is RowKind.TOKENS))
    new: dict[Value, Value] = {}
    selected: dict[Value, Value] = {}
    for value in values:
        if isinstance(value.op, SelectOutputs):
            new[value] = selected[value.inputs[0]]
            continue
        new[value] = selected[value] = replace(value, inputs=tuple(new[x] for x in value.inputs))
        if value.rows is RowKind.TOKENS and value in needed_whole:
            selected[value] = Value(SelectOutputs(), (new[value],), value.width, RowKind.OUTPUTS)
        elif value.rows is RowKind.TOKENS:
            selected[value] = replace(value, inputs=tuple(selected[x] for x in value.inputs), rows=RowKind.OUTPUTS)
    return new


def _fuse_maps(values: list[Value], roots: list[Value]) -> dict[Value, Value]:
    """Fuse elementwise operations, by inlining each formula that has a single use."""
    uses = Counter([x for value in values for x in set(value.inputs)] + roots)
    new: dict[Value, Value] = {}
    for value in values:
        if isinstance(value.op, Elementwise):
            inputs: dict[Value, int] = {}
            parts = [_formula_for(new[x], uses[x] == 1 and x.width == value.width, inputs) for x in value.inputs]
            new[value] = replace(value, op=Elementwise(_substitute(value.op.formula, parts)), inputs=tuple(inputs))
        else:
            new[value] = replace(value, inputs=tuple(new[x] for x in value.inputs))
    return new


_MOST_INPUTS = 8  # stops a chain of residual additions from growing without end


def _formula_for(value: Value, inline: bool, inputs: dict[Value, int]) -> Formula:
    if inline and isinstance(value.op, Elementwise) and len(value.inputs) < _MOST_INPUTS:
        return _substitute(value.op.formula, [inputs.setdefault(x, len(inputs)) for x in value.inputs])
    return inputs.setdefault(value, len(inputs))


def _substitute(formula: Formula, parts: list[Formula]) -> Formula:
    if isinstance(formula, tuple):
        return tuple(part if isinstance(part, str) else _substitute(part, parts) for part in formula)
    return parts[formula] if isinstance(formula, int) else formula
