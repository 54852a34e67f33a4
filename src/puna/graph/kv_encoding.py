"""How the KV cache stores numbers, in NumPy. The reference back end and the migration of saved states use it."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from puna.graph.layout import KV_GROUP

Array = NDArray[Any]
Planes = dict[str, Array]  # as `Region.view` gives them


@cache
def hadamard_matrix(size: int) -> NDArray[np.float32]:
    """The orthonormal Walsh-Hadamard matrix of a power of two, which is its own inverse."""
    signs: Array = np.ones((1, 1))
    while len(signs) < size:
        signs = np.kron([[1, 1], [1, -1]], signs)
    return (signs * size**-0.5).astype(np.float32)


def hadamard(x: Array, size: int) -> Array:
    """Rotate each block of `size` consecutive elements."""
    return np.reshape(x.reshape(-1, size) @ hadamard_matrix(size), x.shape)


def encode(planes: Planes, name: str, at: int | slice, x: Array, bits: int) -> None:
    """Store the keys or values, [..., head, dim], of one or more of a page's tokens."""
    largest = np.finfo(np.float16).max
    x = x.clip(-largest, largest)
    if bits == 16:
        planes[name][at] = x
        return
    groups = x.reshape(*x.shape[:-1], -1, KV_GROUP)
    extreme = np.where(groups.max(-1) >= -groups.min(-1), groups.max(-1), groups.min(-1))
    scales = (extreme / np.float32(-(2 ** (bits - 1)))).astype(np.float16)
    inverse = np.divide(1, scales, out=np.zeros(scales.shape, np.float32), where=scales != 0, dtype=np.float32)
    codes = np.rint(groups * inverse[..., None]).clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1).astype(int)
    if bits == 4:
        codes = codes[..., : KV_GROUP // 2] + 8 | codes[..., KV_GROUP // 2 :] + 8 << 4
    planes[name][at] = codes.reshape(*x.shape[:-1], -1).astype(np.uint8)
    planes[f"{name} scales"][at] = scales


def decode(planes: Planes, name: str, bits: int) -> Array:
    """A page's keys or values, as [token, head, dim]."""
    if bits == 16:
        return planes[name].astype(np.float32)
    scales = planes[f"{name} scales"].astype(np.float32)
    stored = planes[name].reshape(*scales.shape, -1)
    codes = stored.astype(np.int8) if bits == 8 else np.concatenate([stored & 15, stored >> 4], -1).astype(np.int8) - 8
    with np.errstate(invalid="ignore"):  # the unused end of a page may hold anything
        return np.reshape(codes * scales[..., None], (*scales.shape[:2], -1))
