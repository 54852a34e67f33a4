"""Which keys a token sees."""

from puna.graph.ops import AttentionMask
from puna.kernels.language import maximum, minimum
from puna.kernels.values import Record, Value


def seen_keys(sees: AttentionMask, token: Record, run: Record, row: Value) -> tuple[Value, Value]:
    """The index of the first, and one past that of the last. Neither falls from one token of a run to the next."""
    index = token.index
    first = index & 0
    end = index + 1
    if sees.keys != "earlier":
        if sees.spans:
            return token.span_start, token.span_end
        end = run.source_length if sees.keys == "source" else index + run.first + run.length - row
    if sees.window:
        window = min(sees.window, 1 << 30)  # so that the sum cannot overflow
        first = index // window * window if sees.chunked else maximum(0, index - window + 1)
        end = minimum(end, index + window)
    return first, maximum(end, token.span_end) if sees.spans else end
