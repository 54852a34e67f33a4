"""The arithmetic over the vocabulary: log-probabilities, and how far one model's are from another's."""

import math
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# What is found for each token. All but the first need a base model.
SCORE = np.dtype([(name, np.float32) for name in ("logprob", "base_logprob", "kl", "same_top", "difference")])
_BLOCK = 1 << 17  # values worked on at a time, so that each pass over them stays in the cache


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


def in_blocks(work: Callable[[slice], None], shape: tuple[int, ...], pool: Executor) -> None:
    """Call `work` on threads for a few rows at a time. What is not finite is left for the caller to find."""

    def quietly(start: int) -> None:
        with np.errstate(all="ignore"):
            work(slice(start, start + step))

    step = max(1, _BLOCK // shape[1])
    list(pool.map(quietly, range(0, shape[0], step)))


def score(
    logits: Floats,
    targets: NDArray[np.int32],
    pool: Executor,
    base: Callable[[slice], Floats] | None = None,
    floor: float = -math.inf,
) -> NDArray[Any]:
    """A SCORE for each row. `base` gives some rows of log-probabilities, which are unknown at `floor` and below."""
    scores = np.zeros(len(logits), SCORE)

    def work(rows: slice) -> None:
        ours = log_softmax(logits[rows])
        found = scores[rows]
        chosen = np.arange(len(ours)), targets[rows]
        found["logprob"] = ours[chosen]
        if base is None:
            return
        theirs = base(rows)
        found["base_logprob"] = theirs[chosen]
        found["same_top"] = theirs.argmax(-1) == ours.argmax(-1)
        gap = np.subtract(theirs, ours, out=ours)
        if floor > -math.inf:
            gap *= theirs > floor
        found["difference"] = np.maximum(gap.max(-1), -gap.min(-1))
        gap *= np.exp(theirs)
        found["kl"] = gap.sum(-1)

    in_blocks(work, logits.shape, pool)
    return scores


class Mean:
    """A running mean, and its standard error if the values are independent."""

    def __init__(self) -> None:
        self.count = 0
        self._sum = 0.0
        self._squares = 0.0

    def add(self, values: NDArray[Any]) -> None:
        self.count += len(values)
        self._sum += float(values.sum(dtype=np.float64))
        self._squares += float(np.square(values, dtype=np.float64).sum())

    @property
    def value(self) -> float:
        return self._sum / self.count

    @property
    def error(self) -> float:
        return math.sqrt(max(0.0, self._squares / self.count - self.value**2) / max(1, self.count - 1))
