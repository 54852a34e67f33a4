"""Segment Anything's image encoder (SAM), whose attention has a decomposed relative position bias.

Most layers attend within square windows, for which the grid is padded. So the graph has a row for each position of the
padded grid, window by window. The padding is zero after a layer's norm, and hidden from the layers without windows.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.media import shaping
from puna.nn import Batch, Value, Weights, exact_gelu, layer_norm, linear, require, vit
from puna.nn.vision import Compute, Floats, VisionEncoder


class _Positions(NamedTuple):
    """The positions of patches in a window or in the grid.

    Each value has an element for each row of the square, and then one for each column.
    """

    own: Value  # one-hot for the patch's own row and column
    entries: Value  # for a key in each row and column, the index into a layer's two concatenated tables
    trained: int  # the side that the tables are for


def _position_inputs(coordinates: NDArray[np.int64], side: int) -> list[NDArray[Any]]:
    """The inputs for `_Positions`, from [patch, axis]."""
    behind = coordinates.clip(max=side - 1)[:, :, None] - np.arange(side)
    entries = behind + np.array([[side - 1], [3 * side - 2]])
    return [part.reshape(len(coordinates), -1) for part in (behind == 0, entries)]


def _bias(w: Weights, q: Value, places: _Positions) -> vit.AttentionBias:
    """The relative position bias: each query head adds one term for the key's row and one for its column."""
    width = w.config.key_width
    length = places.own.width - 1
    stored = np.stack([table.array(2 * places.trained - 1, width) for table in (w.pos_h, w.pos_w)])
    table = shaping.interpolated(stored, 2, length, "bilinear").reshape(-1, width)
    return vit.AttentionBias(vit.relative_position_scores(q, table, places.entries), places.own)


def _attention(w: Weights, x: Value, batch: Batch, places: _Positions, real: Value | None) -> Value:
    """Attention within windows or, if `real` is given, among all the patches that are not padding."""
    q, k, v = linear(w.qkv, x, 3 * x.width).split(*[x.width] * 3)
    biases = [_bias(w, q, places)]
    if real:
        biases.append(vit.mask_bias(real * -1 + 1, real, w.config.heads))
    return linear(w.out, vit.biased_attention(q, k, v, w.config.heads, batch, biases, windowed=not real), x.width)


class Sam:
    """SAM for a square of `side` patches, up to the neck's 1x1 convolution. The caller runs the rest of the neck."""

    def __init__(self, vision: VisionEncoder, w: Weights, trained: int, side: int, window: int) -> None:
        c = w.config
        require(side and window < trained, "an image is smaller than a window of its patches")
        self._side = side
        self._window = window
        self._padded = -(-side // window) * window
        self._positions = w.pos_embd.lazy_array(trained, trained, c.width)

        def vit_forward(batch: Batch, patches: Value, positions: Value, real: Value, *places: Value) -> Value:
            in_window = _Positions(places[0], places[1], window)
            in_grid = _Positions(places[2], places[3], trained)
            x = vit.convolution(w.patch_embd, patches, c.width, vision.patch) + positions
            for layer in w.layers:
                normed = layer_norm(layer.pre_ln, x)
                if layer.attn.pos_h.shape_of()[0] == 2 * window - 1:
                    x += _attention(layer.attn, normed * real, batch, in_window, None)
                else:
                    x += _attention(layer.attn, normed, batch, in_grid, real)
                inner = linear(layer.mlp.lin1, layer_norm(layer.post_ln, x), layer.mlp.lin1.shape_of()[0])
                x += linear(layer.mlp.lin2, exact_gelu(inner), c.width)
            return layer_norm(w.neck["1"], vit.convolution(w.neck["0"], x, w.neck["0"].shape_of()[0], 1))

        widths = 3 * vision.patch**2, c.width, 1, 2 * window, 2 * window, 2 * side, 2 * side
        self._vit = vision.trace(vit_forward, self._padded**2, *widths)

    def __call__(self, patches: Floats, compute: Compute) -> Floats:
        """Encode the patches into a grid of [row, column, channel]."""
        side = self._side
        window = self._window
        coordinates = shaping.tiles(np.indices((self._padded,) * 2).transpose(1, 2, 0), window).reshape(-1, 2)
        real = coordinates.max(1) < side
        nearest = tuple(coordinates.clip(max=side - 1).T)
        positions = self._positions()
        if len(positions) != side:
            positions = shaping.interpolated(positions, side, side, "bicubic", antialias=True)
        inputs = patches.reshape(side, side, -1)[nearest], positions[nearest], real[:, None]
        places = *_position_inputs(coordinates % window, window), *_position_inputs(coordinates, side)
        x = compute(self._vit, *inputs, *places, windows=[window**2] * (self._padded // window) ** 2)
        grid = np.empty((side, side, x.shape[1]), np.float32)
        grid[tuple(coordinates[real].T)] = x[real]
        return grid
