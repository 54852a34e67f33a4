"""Moves four-bit codes from a checkpoint's order to GGUF's."""

import numpy as np

from puna.gguf.lazy_tensor import Array


def unpacked(pairs: Array) -> Array:
    """One code for each weight. Checkpoints pack two consecutive codes in a byte."""
    return np.stack([pairs & 15, pairs >> 4], -1).reshape(*pairs.shape[:-1], -1)


def packed(scales: Array, codes: Array, groups: int = 1) -> Array:
    """Pack scales [group] and codes [group, weight] into GGUF blocks of `groups` groups each.

    A block has its groups' scales and then their codes, with weights i and i + half a group in one byte.
    """
    (low, high) = np.split(codes, 2, axis=-1)
    blocks = scales.size // groups
    return np.concat([scales.reshape(blocks, -1), (low | high << 4).reshape(blocks, -1)], axis=1)
