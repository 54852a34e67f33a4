"""SmolVLM and Idefics3: SigLIP on each tile of an image and on the whole of it, then a pixel shuffle."""

import math
from functools import partial

from puna import nn
from puna.media import shaping
from puna.models.checkpoint import Checkpoint
from puna.models.vision import colours, hugging_face
from puna.models.vision.registry import converts_projector, projector
from puna.nn import Batch, Config, Value, Weights, vit
from puna.nn.vision import Compute, Floats, Pixels, PlaceholderTokens, ProcessedImage, VisionEncoder

_BORDER = "<fake_token_around_image>"
_WHOLE = "<global-img>"
_LONGEST = 4096  # the longest side to which the processor enlarges an image


@projector("idefics3")
class Idefics3(VisionEncoder):
    placeholder = "<image>"

    def __init__(self, w: Weights, text: Config, most_tokens: int | None) -> None:
        super().__init__(w, text, most_tokens)
        c = w.config
        self._tile = c.count("image_size", high=_LONGEST)
        self._shuffle = c.count("projector.scale_factor", 2)
        self._side = self._tile // self.patch
        nn.require(self._side and self._side % self._shuffle == 0, "an image's patches do not form whole groups")
        self._placeholders = PlaceholderTokens((self._side // self._shuffle) ** 2, self.placeholder)
        self._longest = min(c.count("preproc_image_size", self._tile), _LONGEST)
        if most_tokens:  # room for a square of tiles and the whole image
            across = max(1, math.isqrt(max(0, most_tokens // self._placeholders.length - 1)))
            self._longest = min(self._longest, across * self._tile)
        self._positions = w.v.position_embd.lazy_array(self._side**2, c.width)

        def project(batch: Batch, x: Value) -> Value:
            return nn.linear(w.mm.model.fc, x, text.width)

        self._vit = self.trace(partial(vit.siglip, w.v), self._side**2, 3 * self.patch**2, c.width)
        self._project = self.trace(project, self._placeholders.length, c.width * self._shuffle**2)

    def preprocess(self, image: Pixels) -> ProcessedImage:
        image = shaping.resized(image, *self._fitted(*image.shape[:2]), "lanczos")
        rows, columns = self._grid(*image.shape[:2])
        image = shaping.resized(image, rows * self._tile, columns * self._tile, "lanczos")
        whole = shaping.resized(image, self._tile, self._tile, "lanczos")
        if rows * columns == 1:
            return ProcessedImage([whole], [_BORDER + _WHOLE, self._placeholders, _BORDER])
        parts: list[str | PlaceholderTokens] = []
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                parts += [f"{_BORDER}<row_{row}_col_{column}>", self._placeholders]
            parts.append("\n")
        return ProcessedImage(
            [*shaping.tiles(image, self._tile), whole], [*parts, f"\n{_BORDER}{_WHOLE}", self._placeholders, _BORDER]
        )

    def _fitted(self, height: int, width: int) -> tuple[int, int]:
        """The size with the longer side fixed and the other side even, rounded as the processor does."""
        aspect = width / height
        other = int(self._longest / aspect if width >= height else self._longest * aspect)
        other = max(1, other + other % 2)
        return (other, self._longest) if width >= height else (self._longest, other)

    def _grid(self, height: int, width: int) -> tuple[int, int]:
        aspect = width / height
        along = math.ceil(max(height, width) / self._tile)
        other = int(along * self._tile / aspect if width >= height else along * self._tile * aspect)
        across = max(1, math.ceil(other / self._tile))
        return (across, along) if width >= height else (along, across)

    def encode(self, view: Pixels, compute: Compute) -> Floats:
        covered = slice(self._side * self.patch)  # a tile may end in part of a patch
        patches = shaping.patches(view[covered, covered], self.patch, self.mean, self.deviation)
        x = compute(self._vit, patches, self._positions())
        return compute(self._project, shaping.merged(x.reshape(self._side, self._side, -1), self._shuffle))


@converts_projector("idefics3", "Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")
def convert(model: Checkpoint) -> None:
    whole = model.config
    model.config = model.config.section("vision_config")
    config = model.config
    processor = hugging_face.processor(model)
    config.assume(hidden_size=1152, intermediate_size=3072, num_hidden_layers=12, num_attention_heads=16)
    config.assume(image_size=224, patch_size=32)
    config.require(hidden_act="gelu_pytorch_tanh")
    processor.require(resample=1, max_image_size={"longest_edge": config.count("image_size")})
    hugging_face.describe_tower(model, processor, colours.HALVES)
    size = processor.section("size" if processor.get("do_image_splitting", bool, True) else "max_image_size")
    model.metadata |= {
        "use_gelu": True,
        "vision.projector.scale_factor": whole.count("scale_factor", 2),
        "vision.preproc_image_size": size.count("longest_edge"),
    }
    model.drop(r"^(?!model\.(vision_model|connector)\.)")
