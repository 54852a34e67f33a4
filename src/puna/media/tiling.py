"""Lays an image on a canvas of square tiles, as the processors of Llama 3.2 and Llama 4 do."""

import math

import numpy as np
from numpy.typing import NDArray

from puna.media import shaping


def grids(most: int) -> list[tuple[int, int]]:
    """The rows and columns of every canvas of up to so many tiles."""
    return [(rows, columns) for rows in range(1, most + 1) for columns in range(1, most // rows + 1)]


def on_canvas(image: NDArray[np.uint8], tile: int, most: int) -> NDArray[np.uint8]:
    """Place the image on the tightest canvas that holds it or, if none does, on the one that shrinks it least."""
    height, width = image.shape[:2]

    def misfit(grid: tuple[int, int]) -> tuple[bool, float, int]:
        scale = min(grid[0] * tile / height, grid[1] * tile / width)
        return scale < 1, abs(scale - 1), math.prod(grid)

    rows, columns = min(grids(most), key=misfit)
    # A small image is enlarged only enough to fill one tile.
    size = _fitted(height, width, min(max(height, tile), rows * tile), min(max(width, tile), columns * tile))
    return shaping.padded(shaping.resized(image, *size, "bilinear"), rows * tile, columns * tile)


def _fitted(height: int, width: int, most_height: int, most_width: int) -> tuple[int, int]:
    """The largest size within the bounds that keeps the aspect ratio, rounded as the processors do."""
    if most_width / width < most_height / height:
        return min(max(1, int(height * (most_width / width))), most_height), most_width
    return most_height, min(max(1, int(width * (most_height / height))), most_width)
