"""An attention mask is never stored. Each query attends to one contiguous range of keys, which is computed here."""

from puna.graph.ops import AttentionMask
from puna.kernels.language import maximum, minimum
from puna.kernels.values import Record, Value


def mask_range(mask: AttentionMask, token: Record, run: Record, row: Value) -> tuple[Value, Value]:
    """The index of a token's first visible key, and one past its last. Neither decreases along a run."""
    index = token.index
    first = index & 0
    end = index + 1
    if mask.keys != "earlier":
        if mask.spans:
            return token.span_start, token.span_end
        end = run.source_length if mask.keys == "source" else index + run.first + run.length - row
    if mask.window:
        window = min(mask.window, 1 << 30)  # so that the sum cannot overflow
        first = index // window * window if mask.chunked else maximum(0, index - window + 1)
        end = minimum(end, index + window)
    return first, maximum(end, token.span_end) if mask.spans else end
