"""Phi-4 reasoning vision: SigLIP 2 on the whole image, near its own size and shape, with a token for each patch."""

import math
from bisect import bisect_right

from puna import nn
from puna.errors import ModelFileError
from puna.media import shaping
from puna.models.checkpoint import Checkpoint
from puna.models.vision import colours, hugging_face
from puna.models.vision.registry import converts_projector, projector
from puna.nn import Batch, Config, Value, Weights, vit
from puna.nn.vision import Compute, Floats, Pixels, PlaceholderTokens, ProcessedImage, VisionEncoder

# The processor finds its scale by halving the range from 1e-6 to 100 until it is narrower than 1e-5.
_LEAST_SCALE = 1e-6
_SCALE_STEPS = 1 << 24
_SCALE_STEP = (100 - _LEAST_SCALE) / _SCALE_STEPS


@projector("phi4")
class Phi4(VisionEncoder):
    placeholder = "<image>"

    def __init__(self, w: Weights, text: Config, most_tokens: int | None) -> None:
        super().__init__(w, text, most_tokens)
        c = w.config
        area = self.patch**2
        self._least, most = (c.count(f"image_{end}_pixels", low=area) // area for end in ("min", "max"))
        self._most = min(most, most_tokens or most)
        self._side = c.count("image_size") // self.patch
        self._positions = w.v.position_embd.lazy_array(self._side**2, c.width)

        def vit_forward(batch: Batch, patches: Value, positions: Value) -> Value:
            x = vit.siglip(w.v, batch, patches, positions, normed=False)
            return nn.linear(w.mm["2"], nn.exact_gelu(nn.linear(w.mm["0"], x, text.width)), text.width)

        self._vit = self.trace(vit_forward, self._most, 3 * area, c.width)

    def preprocess(self, image: Pixels) -> ProcessedImage:
        """Use the largest scale that gives no more patches than the image has whole ones, within the model's bounds."""
        height, width = image.shape[:2]
        allowed = min(max((height // self.patch) * (width // self.patch), self._least), self._most)

        def grid(step: int) -> list[int]:
            return [math.ceil(side * (_LEAST_SCALE + step * _SCALE_STEP) / self.patch) for side in (height, width)]

        rows, columns = grid(bisect_right(range(1, _SCALE_STEPS), allowed, key=lambda step: math.prod(grid(step))))
        view = shaping.resized(image, rows * self.patch, columns * self.patch, "bilinear")
        return ProcessedImage([view], [PlaceholderTokens(rows * columns, self.placeholder)])

    def encode(self, view: Pixels, compute: Compute) -> Floats:
        rows, columns = (side // self.patch for side in view.shape[:2])
        table = self._positions().reshape(self._side, self._side, -1)
        positions = shaping.interpolated(table, rows, columns, "bilinear", antialias=True)
        patches = shaping.patches(view, self.patch, self.mean, self.deviation)
        return compute(self._vit, patches, positions.reshape(len(patches), -1))


@converts_projector("phi4", "Phi4ForCausalLMV")
def convert(model: Checkpoint) -> None:
    whole = model.config
    model.config = model.config.section("vision_config")
    config = model.config
    processor = hugging_face.processor(model)
    whole.require(mm_projector_type="mlp2x_gelu")
    config.require(hidden_act="gelu_pytorch_tanh")
    processor.require(resample=2)
    processor.assume(patch_size=config.count("patch_size", 16))
    patch = processor.count("patch_size")
    last = config.count("num_hidden_layers") - 1
    if not last:
        raise ModelFileError(f"{config.path} gives the image encoder one layer, but its last is not used")
    side = math.isqrt(config.count("num_patches", 256))
    config.values |= {"patch_size": patch, "image_size": side * patch, "num_hidden_layers": last}
    hugging_face.describe_tower(model, processor, colours.HALVES)
    for end, usual in (("min", 256), ("max", 3600)):
        key = f"{end}_num_patches"
        model.metadata[f"vision.image_{end}_pixels"] = processor.count(key, whole.count(key, usual)) * patch**2
    model.metadata["use_gelu"] = True
    model.drop(rf"^(?!model\.(vision_tower|mm_projector)\.)|\.(head|post_layernorm|layers\.{last})\.")
    model.rename(r"^model\.vision_tower\.", "")
    model.rename(r"^model\.mm_projector\.", "mm.")
    model.rearrange(r"patch_embedding\.weight", lambda w: w.reshape(len(w), patch, patch, 3).transpose(0, 3, 1, 2))
