"""A traced model before fusion, which adapters rewrite and from which hidden states are read."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from puna.graph.build import Graph, build, ordered
from puna.graph.ops import Concat, ExpertMatMul, MatMul, SelectOutputs
from puna.graph.value import RowKind, Value, derive

_LAYER = re.compile(r"(.*\bblk\.)(\d+)\.")


class Stack(NamedTuple):
    """The residual stream of an encoder or a decoder."""

    between: list[Value]  # the input of each layer, and then the output of the last
    final: Value  # after the last norm, if there is one


@dataclass(frozen=True)
class UnfusedGraph:
    result: Value
    stacks: list[Stack]  # an encoder's comes before its decoder's

    @classmethod
    def of(cls, result: Value, applied: Mapping[str, tuple[Value, Value]]) -> "UnfusedGraph":
        """Find the residual stream without help from the family: it is the first input of a weight in each layer.

        `applied` has the input and the output of each weight, in the order of tracing.
        """
        inputs: dict[str, dict[str, Value]] = {}
        ends: dict[str, tuple[Value, Value]] = {}
        stack = None
        for name, (x, y) in applied.items():
            if found := _LAYER.match(name):
                stack = found[1]
                inputs.setdefault(stack, {}).setdefault(found[2], x)
                ends.pop(stack, None)
            elif stack and name.endswith("norm."):
                ends.setdefault(stack, (x, y))
        last = next(value.inputs[0] for value in ordered([result]) if isinstance(value.op, SelectOutputs))
        pairs = [(list(layers.values()), *ends.get(stack, (last, last))) for stack, layers in inputs.items()]
        return cls(result, [Stack([*before, after], final) for before, after, final in pairs])

    def mapped(self, new: Mapping[Value, Value]) -> "UnfusedGraph":
        return UnfusedGraph(new[self.result], [Stack([new[x] for x in s.between], new[s.final]) for s in self.stacks])

    @cached_property
    def numbers(self) -> dict[Value, int]:
        """Every value in order, with a number that is the same in each trace of the model."""
        return {value: number for number, value in enumerate(ordered([self.result]))}

    @property
    def products(self) -> list[Value]:
        return [value for value in self.numbers if isinstance(value.op, MatMul | ExpertMatMul)]

    def numbered(self, numbers: Sequence[int]) -> tuple[Value, ...]:
        values = list(self.numbers)
        return tuple(values[number] for number in numbers)


def reading(values: Sequence[Value]) -> Graph:
    """The graph whose result is these values concatenated. It computes only what they need."""
    rows = [x if x.rows is RowKind.OUTPUTS else Value(SelectOutputs(), (x,), x.width, RowKind.OUTPUTS) for x in values]
    return build(derive(Concat(), *rows, width=sum(x.width for x in rows)))
