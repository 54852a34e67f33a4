"""Operations with a state of fixed size, in NumPy."""

import numpy as np

from puna.backends.reference.operations import Array, OpContext, compute
from puna.graph.recurrent import CausalConv, LinearRecurrence


@compute.register
def _causal_conv(op: CausalConv, context: OpContext, x: Array) -> Array:
    result = np.zeros(x.shape)
    for row, earlier in context.recurrent(op.slot_offset, len(op.taps) - 1, context.width):
        window = np.vstack([earlier, x[row]])
        result[row] = (window * op.taps).sum(0)
        earlier[:] = window[1:]
    return result


@compute.register
def _linear_recurrence(op: LinearRecurrence, context: OpContext, *inputs: Array) -> Array:
    q, k, v, decays, strengths, *erasing = (np.broadcast_to(x, (len(context.tokens), x.shape[1])) for x in inputs)
    heads = strengths.shape[1]
    result = np.zeros(v.shape)
    sharing = heads * op.key_width // k.shape[1]
    for row, state in context.recurrent(op.slot_offset, heads, op.key_width, context.width // heads):
        query, key, *pair = (x[row].reshape(-1, 1, op.key_width).repeat(sharing, 0) for x in (q, k, *erasing))
        erased = pair[1].mT @ (pair[0] @ state) if pair else 0
        if op.rates is None:
            state *= decays[row].reshape(heads, -1, 1)
        else:
            state *= np.exp(decays[row].reshape(heads, 1, -1) * op.rates)
        update = v[row].reshape(heads, 1, -1) - (key @ state if op.delta else 0)
        state += key.mT @ (update * strengths[row].reshape(-1, 1, 1)) + erased
        result[row] = (query @ state).ravel()
    return result
