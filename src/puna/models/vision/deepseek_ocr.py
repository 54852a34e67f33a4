"""DeepSeek-OCR: SAM, a 16-fold convolutional compressor and CLIP, on each tile and then on the whole image."""

import math

import numpy as np

from puna import nn
from puna.media import shaping
from puna.models.checkpoint import Checkpoint
from puna.models.ollama import Translation
from puna.models.settings import JsonConfig
from puna.models.vision import colours, hugging_face, ollama
from puna.models.vision.registry import converts_projector, from_ollama, projector
from puna.models.vision.sam import Sam
from puna.nn import Batch, Config, Value, Weights, vit
from puna.nn.vision import Compute, EncoderGraph, Floats, Pixels, PlaceholderTokens, ProcessedImage, VisionEncoder

_TILE = 640
_WINDOW = 14
_FEWEST_TILES = 2
_MOST_TILES = 9
_SHRINK = 4  # patches along the side of a token
_GREY = 127


@projector("deepseekocr")
class DeepseekOcr(VisionEncoder):
    placeholder = "<image>\n"  # its prompts have a newline after an image, which its templates omit

    def __init__(self, w: Weights, text: Config, most_tokens: int | None) -> None:
        super().__init__(w, text, most_tokens)
        c = w.config
        # The file's main sizes are CLIP's, but its one epsilon is SAM's.
        sizes = {
            "block_count": "block_count",
            "embedding_length": "embedding_length",
            "attention.head_count": "head_count",
        }
        sam = w.v.sam.overriding({ours: c.count(f"sam.{theirs}") for ours, theirs in sizes.items()})
        self.patch = sam.patch_embd.shape_of()[-1]
        trained = math.isqrt(math.prod(sam.pos_embd.shape_of()[:-1]))
        self._whole = trained * self.patch
        self._tile = c.count("preproc_tile_size", _TILE, high=self._whole - 1)
        self._sams = {
            size: Sam(self, sam, trained, self.patches_along(size, _SHRINK), c.count("window_size", _WINDOW))
            for size in (self._whole, self._tile)
        }
        nn.require(sam.net_3.shape_of()[0] == c.width, "SAM's results are not as wide as CLIP")
        self._convolutions = self._trace_convolutions(sam, trained)
        self._trace_clip(w.overriding({"attention.layer_norm_epsilon": 1e-5}), (trained // _SHRINK) ** 2 + 1)
        self._line_end, self._end = (
            w.v.lazy_array(text.width, name=name) for name in ("image_newline", "view_seperator")
        )
        most = c.count("preproc_max_tiles", _MOST_TILES, high=256)
        grids = [(n // across, across) for n in range(most + 1) for across in range(1, n + 1) if n % across == 0]
        self._grids = [
            grid
            for grid in grids
            if math.prod(grid) >= c.count("preproc_min_tiles", _FEWEST_TILES)
            and (not most_tokens or self._tokens(*grid) <= most_tokens)
        ]

    def _trace_convolutions(self, w: Weights, side: int) -> list[tuple[EncoderGraph, int]]:
        """Trace the convolutions between SAM and CLIP. Returns each graph with its stride."""

        def convolution(kernel: Weights, depth: int, side: int, norm: Weights | None = None) -> EncoderGraph:
            def convolve(batch: Batch, x: Value) -> Value:
                y = vit.convolution(kernel, x, kernel.shape_of()[0], 3)
                return nn.layer_norm(norm, y) if norm else y

            return self.trace(convolve, side**2, 9 * depth)

        first, second, third = (kernel.shape_of()[0] for kernel in (w.neck["0"], w.neck["2"], w.net_2))
        neck = convolution(w.neck["2"], first, side, w.neck["3"])
        return [(neck, 1), (convolution(w.net_2, second, side // 2), 2), (convolution(w.net_3, third, side // 4), 2)]

    def _trace_clip(self, w: Weights, most_rows: int) -> None:
        c = w.config
        w.v.patch_embd.discard()  # SAM's results take the place of its patches
        self._clip_side = math.isqrt(max(1, w.v.position_embd.shape_of()[0] - 1))
        self._positions = w.v.position_embd.lazy_array(self._clip_side**2 + 1, c.width)
        self._class = w.v.lazy_array(c.width, name="class_embd")

        def vit_forward(batch: Batch, features: Value, positions: Value) -> Value:
            x = nn.layer_norm(w.v.pre_ln, features + positions)
            for layer in w.v.layers:
                x = vit.block(layer, x, batch, nn.quick_gelu)
            return nn.linear(w.mm.model.fc, nn.concat([x, features]), self.width)

        self._clip = self.trace(vit_forward, most_rows, c.width, c.width)

    def _tokens(self, rows: int, columns: int) -> int:
        """The token count for a grid of tiles. Each row of tokens ends in a newline, and the image in a separator."""
        tile, whole = (size // (self.patch * _SHRINK) for size in (self._tile, self._whole))
        return rows * tile * (columns * tile + 1) + whole * (whole + 1) + 1

    def preprocess(self, image: Pixels) -> ProcessedImage:
        """Each view is a row of tiles, because their rows of tokens are joined."""
        scale = self._whole / max(image.shape[:2])
        height, width = (max(1, round(side * scale)) for side in image.shape[:2])
        small = shaping.resized(image, height, width, "bicubic")
        whole = shaping.padded(small, self._whole, self._whole, _GREY, centred=True)
        rows, columns = self._grid(*image.shape[:2])
        strips = (
            np.vsplit(shaping.resized(image, rows * self._tile, columns * self._tile, "bicubic"), rows) if rows else []
        )
        return ProcessedImage([*strips, whole], [PlaceholderTokens(self._tokens(rows, columns), "<image>"), "\n"])

    def _grid(self, height: int, width: int) -> tuple[int, int]:
        """The grid of tiles nearest in aspect ratio.

        Ties go to the largest that the image would more than half fill.
        """
        if max(height, width) <= self._tile or not self._grids:
            return 0, 0
        misfits = [abs(width / height - columns / rows) for rows, columns in self._grids]
        least = min(misfits)
        nearest = [grid for grid, misfit in zip(self._grids, misfits) if misfit == least]
        return [nearest[0], *(grid for grid in nearest if 2 * height * width > math.prod(grid) * self._tile**2)][-1]

    def encode(self, view: Pixels, compute: Compute) -> Floats:
        grid = np.hstack([self._encode_square(tile, compute) for tile in shaping.tiles(view, len(view))])
        rows = np.hstack([grid, np.tile(self._line_end(), (len(grid), 1, 1))]).reshape(-1, self.width)
        return np.vstack([rows, self._end()]) if len(view) == self._whole else rows

    def _encode_square(self, square: Pixels, compute: Compute) -> Floats:
        grid = self._sams[len(square)](shaping.patches(square, self.patch, self.mean, self.deviation), compute)
        for graph, stride in self._convolutions:
            side = len(grid) // stride
            grid = compute(graph, shaping.neighbourhoods(grid, stride)).reshape(side, side, -1)
        table = self._positions()
        trained = table[1:].reshape(self._clip_side, self._clip_side, -1)
        positions = shaping.interpolated(trained, side, side, "bicubic", antialias=True).reshape(side**2, -1)
        features = np.vstack([self._class(), grid.reshape(side**2, -1)])
        return compute(self._clip, features, np.vstack([table[0], positions]))[1:].reshape(side, side, -1)


@converts_projector("deepseekocr", "DeepseekOCRForCausalLM")
def convert(model: Checkpoint) -> None:
    whole = model.config
    towers = model.config.section("vision_config").section("width")
    sam = towers.section("sam_vit_b")
    clip = towers.section("clip-l-14-224")
    whole.section("projector_config").require(projector_type="linear")
    model.config = clip
    clip.assume(hidden_size=clip.count("width"), intermediate_size=4 * clip.count("width"))
    clip.assume(num_hidden_layers=clip.count("layers"), num_attention_heads=clip.count("heads"))
    processor = hugging_face.processor(model)
    processor.assume(**JsonConfig.read(model.folder / "processor_config.json", optional=True).values)
    hugging_face.describe_tower(model, processor, colours.HALVES)
    model.metadata |= {
        "use_gelu": True,
        "vision.sam.block_count": sam.count("layers"),
        "vision.sam.embedding_length": sam.count("width"),
        "vision.sam.head_count": sam.count("heads"),
        "vision.window_size": sam.count("window_size", _WINDOW),
        "vision.preproc_tile_size": processor.count("tile_size", _TILE),
        "vision.preproc_min_tiles": processor.count("min_patches", _FEWEST_TILES),
        "vision.preproc_max_tiles": processor.count("max_patches", _MOST_TILES),
    }
    model.drop(r"^(lm_head|model\.(embed_tokens|layers|norm))\.|\.position_ids$")
    model.rename(r"(pos_embed|rel_pos_[hw])$", r"\1.weight")
    model.rename(r"^model\.sam_model\.neck\.", "v.sam.neck.")


@from_ollama("deepseekocr", "deepseek2-ocr")
def translate(file: Translation) -> None:
    file.alias("vision.head_count", "vision.attention.head_count")
    for name in ("block_count", "embedding_length", "head_count"):
        file.alias(f"sam.{name}", f"vision.sam.{name}")
    file.default("vision.attention.layer_norm_epsilon", 1e-6)
    ollama.describe_colours(file, colours.HALVES)
    names = {
        r"^s\.position_embd$": "s.pos_embd.weight",
        r"^s\.": "v.sam.",
        r"\.attn\.proj\.": ".attn.out.",
        r"\.rel_(pos_[hw])$": r".\1.weight",
        r"\.norm1\.|\.pre_layrnorm\.": ".pre_ln.",
        r"\.norm2\.": ".post_ln.",
        r"\.self_attn\.(\w+)_proj\.": r".attn_\1.",
        r"\.layer_norm(\d)\.": r".ln\1.",
        r"\.mlp\.fc1\.": ".ffn_up.",
        r"\.mlp\.fc2\.": ".ffn_down.",
        r"^mm\.layers\.": "mm.model.fc.",
        r"^mm\.(image_newline|view_seperator)$": r"v.\1",
    }
    for theirs, ours in names.items():
        file.rename(theirs, ours)
