"""Random weights in any format, for tests and timing."""

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray

from puna.quant.format import Format


@cache
def _sane_blocks(format: Format, peak: float) -> NDArray[np.uint8]:
    """Random bytes mostly give absurd scales, so keep the blocks whose largest weight is nearest `peak`."""
    blocks = np.random.default_rng(format.id).integers(
        0, 256, (max(1 << 14, (1 << 19) // format.block), format.size), np.uint8
    )
    with np.errstate(all="ignore"):
        distances = abs(np.log(abs(format.decode(blocks)).max(1).astype(float) / peak))
    return blocks[np.argsort(distances)[: len(blocks) // 128]]


def random_weights(format: Format, shape: tuple[int, ...], rng: np.random.Generator) -> NDArray[np.uint8]:
    """The bytes of a random matrix that roughly preserves the magnitude of its input."""
    blocks = _sane_blocks(format, 2.0 ** round((1 if format.quantized else 0) - math.log2(shape[-1]) / 2))
    count = math.prod(shape) // format.block
    some = blocks[rng.integers(0, len(blocks), min(count, 1_000_003))].ravel()
    return np.resize(some, count * format.size)
