"""Applies LoRA adapters and control vectors by rewriting a traced model, with no operation of their own.

Each adapter's change is multiplied by a column of the step's `scales`, so every token has scales of its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

from puna.errors import RequestError
from puna.gguf import Tensor
from puna.gguf.adapters import EMBEDDINGS, HEAD, AdapterFile, ControlVector, Lora, Pair, second_scales
from puna.graph.build import ordered
from puna.graph.ops import Embed, ExpertMatMul, Gather, GraphInput, MatMul, SelectOutputs
from puna.graph.value import RowKind, Value, constant, derive
from puna.models.unfused_graph import UnfusedGraph


def adapt(
    unfused: UnfusedGraph, adapters: Sequence[AdapterFile], architecture: str, tensors: Mapping[str, Tensor]
) -> dict[Value, Value]:
    """Returns the adapted value for each of the model's values."""

    @cache
    def scale(column: int, rows: RowKind) -> Value:
        if rows is RowKind.OUTPUTS:
            return Value(SelectOutputs(), (scale(column, RowKind.TOKENS),), 1, rows)
        return Value(GraphInput(column, "scales"), (), 1, rows)

    values = ordered([unfused.result])
    new = dict[Value, Value]()
    loras = {column: lora for column, lora in enumerate(adapters) if isinstance(lora, Lora)}
    pairs = {column: _pairs(lora, architecture, values) for column, lora in loras.items()}
    steering = {i: _directions(each, unfused) for i, each in enumerate(adapters) if isinstance(each, ControlVector)}
    for value in values:
        plain = new[value] = replace(value, inputs=tuple(new[x] for x in value.inputs))
        for column, own in pairs.items():
            if value in own:
                change = _change(plain, own[value], tensors)
                new[value] += change * (scale(column, value.rows) * own[value].factor)
        for column, directions in steering.items():
            if value in directions:
                new[value] += directions[value] * scale(column, value.rows)
    return new


def _pairs(lora: Lora, architecture: str, values: list[Value]) -> dict[Value, Pair]:
    """The LoRA matrices for each value that the adapter changes. A tied LM head is adapted separately, as in PEFT."""
    lora.check_architecture(architecture)
    pairs = {}
    unused = set(lora.pairs)
    for value in values:
        match value.op:
            case Embed(weight):
                name = weight.name
            case MatMul(weight) | ExpertMatMul(weight):
                name = HEAD if weight.name == EMBEDDINGS else weight.name
            case _:
                continue
        if name in lora.pairs:
            pairs[value] = lora.pair_for(name, weight)
            unused.discard(name)
    if unused:
        raise lora.misplaced(min(unused))
    return pairs


def _change(plain: Value, pair: Pair, tensors: Mapping[str, Tensor]) -> Value:
    op = plain.op
    rank = pair.b.shape[-1]
    if isinstance(op, Embed):
        return derive(MatMul(pair.b), Value(replace(op, table=pair.a), (), rank, plain.rows), width=plain.width)
    assert isinstance(op, MatMul | ExpertMatMul)
    x, *choices = plain.inputs
    narrow = derive(replace(op, weight=pair.a), x, *choices, width=rank * (choices[0].width if choices else 1))
    change = derive(replace(op, weight=pair.b), narrow, *choices, width=plain.width)
    if (later := second_scales(op.weight, tensors)) is None:
        return change
    divisors = constant(later.repeat(pair.b.shape[-2]))
    return change / (derive(Gather(), divisors, *choices, width=plain.width) if choices else divisors)


def _directions(vector: ControlVector, unfused: UnfusedGraph) -> dict[Value, Value]:
    outputs = unfused.stacks[-1].between[1:]
    for layer, row in vector.directions.items():
        if layer >= len(outputs) or row.size != outputs[layer].width:
            raise RequestError(
                f"the control vector {vector.path} has {row.size} numbers for layer {layer}, but the model has layers"
                f" 0 to {len(outputs) - 1} of width {outputs[0].width}; use it with the model that it was made for"
            )
    return {outputs[layer]: constant(row) for layer, row in vector.directions.items()}
