"""What Qwen's image encoders share: dynamic resolution, 2-D RoPE, and a merger of patches into tokens."""

import math

import numpy as np
from numpy.typing import NDArray

from puna import nn
from puna.media import shaping
from puna.models.checkpoint import Checkpoint
from puna.models.vision import hugging_face
from puna.models.vision.colours import Colours
from puna.nn import Config, Value, Weights, vit
from puna.nn.vision import Floats, Pixels, PlaceholderTokens, ProcessedImage, VisionEncoder

_START = "<|vision_start|>"
_PAD = "<|image_pad|>"
_END = "<|vision_end|>"
_USUAL_MOST = 4096  # tokens, as in llama.cpp. The processors allow four times as many, whose attention takes minutes.
_MOST = 16384


class QwenVision(VisionEncoder):
    placeholder = _START + _PAD + _END
    least_tokens: int  # the published processor's minimum, for files that do not state one

    def __init__(self, w: Weights, text: Config, most_tokens: int | None) -> None:
        super().__init__(w, text, most_tokens)
        c = w.config
        self.merge = c.count("spatial_merge_size", 2, high=16)
        self._frequencies = vit.axis_frequencies(c, 10000)
        self.side = self.patch * self.merge  # the side of a token, in pixels
        least, most = (c.count(f"image_{end}_pixels", 0, low=0, high=1 << 31) for end in ("min", "max"))
        area = self.side**2
        self._most_pixels = max(area, min(most or _MOST * area, (most_tokens or _USUAL_MOST) * area))
        self._least_pixels = min(least or self.least_tokens * area, self._most_pixels)
        self.most_tokens = self._most_pixels // area
        self.most_patches = self.most_tokens * self.merge**2

    def preprocess(self, image: Pixels) -> ProcessedImage:
        rows, columns = self._grid(*image.shape[:2])
        view = shaping.resized(image, rows * self.side, columns * self.side, "bicubic")
        return ProcessedImage([view], [_START, PlaceholderTokens(rows * columns, _PAD, columns), _END])

    def _grid(self, height: int, width: int) -> tuple[int, int]:
        """The rows and columns of an image's tokens, rounded as the processor's `smart_resize` does."""
        rows = round(height / self.side)
        columns = round(width / self.side)
        if rows * columns * self.side**2 < self._least_pixels:
            growth = math.sqrt(self._least_pixels / (height * width))
            rows, columns = (math.ceil(length * growth / self.side) for length in (height, width))
        if rows * columns > self.most_tokens:
            excess = math.sqrt(height * width / self._most_pixels)
            rows, columns = (math.floor(length / excess / self.side) for length in (height, width))
        # A strip that is less than a token thick would otherwise pass the limit.
        return min(max(1, rows), self.most_tokens), min(max(1, columns), self.most_tokens)

    def tokens(self, view: Pixels) -> NDArray[np.intp]:
        """The row-major indices of each token's patches, as [row, column, patch]."""
        rows, columns = (length // self.patch for length in view.shape[:2])
        groups = shaping.merged(np.arange(rows * columns).reshape(rows, columns, 1), self.merge)
        return groups.reshape(rows // self.merge, columns // self.merge, -1)

    def inputs(self, view: Pixels, order: NDArray[np.intp]) -> tuple[Floats, Floats]:
        """The normalized pixels and the RoPE angles of the patches with these indices."""
        angles = vit.rope_2d_table(np.stack(np.divmod(order, view.shape[1] // self.patch)), self._frequencies)
        return shaping.patches(view, self.patch, self.mean, self.deviation)[order], angles

    def embed(self, w: Weights, patches: Value) -> Value:
        """The patch embedding has a kernel for each of two video frames, and a still image is used as both."""
        first, second = (
            vit.convolution(w.v.patch_embd, patches, w.config.width, self.patch, name)
            for name in ("weight", "weight.1")
        )
        return first + second


def merger(first: Weights, second: Weights, x: Value, width: int) -> Value:
    return nn.linear(second, nn.exact_gelu(nn.linear(first, x, x.width)), width)


def convert_tower(model: Checkpoint, colours: Colours) -> None:
    """Convert the parts that Qwen's ViTs share. `model.config` must already be the vision section."""
    config = model.config
    processor = hugging_face.processor(model)
    config.assume(num_hidden_layers=config.count("depth"), num_attention_heads=config.count("num_heads", 16))
    config.require(temporal_patch_size=2, in_channels=3, in_chans=3)
    config.section("rope_parameters").require(rope_theta=1e4)
    merge = config.count("spatial_merge_size", 2)
    processor.require(resample=3, patch_size=config.count("patch_size"), merge_size=merge, temporal_patch_size=2)
    hugging_face.describe_tower(model, processor, colours)
    model.metadata["vision.spatial_merge_size"] = merge
    for end, edge in (("min", "shortest_edge"), ("max", "longest_edge")):
        if pixels := processor.count(f"{end}_pixels", processor.section("size").count(edge, 0)):
            model.metadata[f"vision.image_{end}_pixels"] = pixels

    model.rename(r"^model\.visual\.", "visual.")
    model.drop(r"^(?!visual\.)")
    frames = {"v.patch_embd.weight": lambda both: both[:, :, 0], "v.patch_embd.weight.1": lambda both: both[:, :, 1]}
    model.split(r"^visual\.patch_embed\.proj\.weight$", frames)
