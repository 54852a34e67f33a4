"""The steps that image processors share. An image or a grid of patches is an array of [row, column, channel]."""

from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

Number = TypeVar("Number", bound=np.generic)


def resized(
    image: NDArray[np.uint8], height: int, width: int, method: Literal["bilinear", "bicubic", "lanczos"]
) -> NDArray[np.uint8]:
    from PIL import Image

    if image.shape[:2] == (height, width):
        return image
    return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling[method.upper()]))


def padded(
    image: NDArray[np.uint8], height: int, width: int, colour: ArrayLike = 0, centred: bool = False
) -> NDArray[np.uint8]:
    """Pad the image below and to the right, or on all sides if `centred`."""
    top, left = ((height - image.shape[0]) // 2, (width - image.shape[1]) // 2) if centred else (0, 0)
    canvas = np.full((height, width, 3), colour, np.uint8)
    canvas[top : top + image.shape[0], left : left + image.shape[1]] = image
    return canvas


def tiles(grid: NDArray[Number], size: int) -> NDArray[Number]:
    """Cut a grid into squares, in row-major order: [tile, row, column, channel]."""
    height, width, channels = grid.shape
    squares = grid.reshape(height // size, size, width // size, size, channels).swapaxes(1, 2)
    return squares.reshape(-1, size, size, channels)


def merged(grid: NDArray[Number], size: int, channels_first: bool = False) -> NDArray[Number]:
    """Flatten each square to a row. This is a pixel shuffle or, with `channels_first`, the input of a convolution."""
    squares = tiles(grid, size)
    return (squares.transpose(0, 3, 1, 2) if channels_first else squares).reshape(len(squares), -1)


def pooled(grid: NDArray[np.float32], size: int) -> NDArray[np.float32]:
    """Average pooling: one row for each square."""
    return np.asarray(tiles(grid, size).mean(axis=(1, 2)))


def neighbourhoods(grid: NDArray[Number], stride: int) -> NDArray[Number]:
    """im2col for a 3x3 convolution with zero padding."""
    squares = np.lib.stride_tricks.sliding_window_view(np.pad(grid, [(1, 1), (1, 1), (0, 0)]), (3, 3), axis=(0, 1))
    return squares[::stride, ::stride].reshape(-1, 9 * grid.shape[2])


def patches(image: NDArray[np.uint8], size: int, mean: ArrayLike, deviation: ArrayLike) -> NDArray[np.float32]:
    """Cut an image into patches, one to a row, with the pixels scaled to 0..1 and normalized."""
    rows = merged(image, size, channels_first=True).astype(np.float32)
    rows /= 255
    rows -= np.asarray(mean, np.float32).repeat(size * size)
    rows /= np.asarray(deviation, np.float32).repeat(size * size)
    return rows


def interpolated(
    grid: NDArray[Any],
    height: int,
    width: int,
    method: Literal["bilinear", "bicubic"],
    *,
    corners: bool = False,
    antialias: bool = False,
) -> NDArray[np.float32]:
    """Position embeddings at another size, as PyTorch's `interpolate` gives them. `corners` is `align_corners`."""
    for size in (width, height):
        weights = _weights(grid.shape[1], size, method == "bicubic", corners, antialias)
        grid = np.einsum("ij,hjc->ihc", weights, grid)  # not a matrix product, whose bits depend on BLAS's threads
    return grid.astype(np.float32)


def _weights(old: int, new: int, cubic: bool, corners: bool, antialias: bool) -> NDArray[np.float32]:
    """Interpolation weights, as [new, old]. Points past an edge are clamped, or with `antialias` left out."""
    centres = np.linspace(0, old - 1, new) if corners else (np.arange(new) + 0.5) * old / new - 0.5
    points = np.arange(old) if antialias else np.arange(-2, old + 2)
    x = abs(centres[:, None] - points) / (max(1, old / new) if antialias else 1)
    a = -0.5 if antialias else -0.75
    curve = np.where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a * (x < 2))
    weights = np.zeros((new, old))
    np.add.at(weights.T, points.clip(0, old - 1), (curve if cubic else np.maximum(0, 1 - x)).T)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)
