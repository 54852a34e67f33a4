"""Gemma 3: SigLIP on the image resized to a square, then average pooling of the patches."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from puna import nn
from puna.gguf import Tensor, fetch
from puna.graph.ops import MatMul
from puna.graph.value import derive
from puna.media import shaping
from puna.models.checkpoint import Checkpoint
from puna.models.ollama import Translation
from puna.models.vision import colours, hugging_face, ollama
from puna.models.vision.registry import converts_projector, from_ollama, projector
from puna.nn import Batch, Config, Value, Weights, vit
from puna.nn.vision import Compute, Floats, Pixels, PlaceholderTokens, ProcessedImage, VisionEncoder


@projector("gemma3")
class Gemma3(VisionEncoder):
    placeholder = "<start_of_image>"

    def __init__(self, w: Weights, text: Config, most_tokens: int | None) -> None:
        super().__init__(w, text, most_tokens)
        c = w.config
        self._size = c.count("image_size")
        self._pool = c.count("projector.scale_factor", 4)
        self._side = self.patches_along(self._size, self._pool)
        self.longest_span = (self._side // self._pool) ** 2
        self._positions = w.v.position_embd.lazy_array(self._side**2, c.width)

        def project(batch: Batch, x: Value) -> Value:
            matrix = _transposed(w.mm.input_projection.matrix(x.width, text.width))
            return derive(MatMul(matrix), nn.rms_norm(w.mm.soft_emb_norm, x), width=text.width)

        self._vit = self.trace(partial(vit.siglip, w.v), self._side**2, 3 * self.patch**2, c.width)
        self._project = self.trace(project, self.longest_span, c.width)

    def preprocess(self, image: Pixels) -> ProcessedImage:
        view = shaping.resized(image, self._size, self._size, "bilinear")
        placeholders = PlaceholderTokens(self.longest_span, "<image_soft_token>", bidirectional=True)
        return ProcessedImage([view], ["\n\n<start_of_image>", placeholders, "<end_of_image>\n\n"])

    def encode(self, view: Pixels, compute: Compute) -> Floats:
        x = compute(self._vit, shaping.patches(view, self.patch, self.mean, self.deviation), self._positions())
        return compute(self._project, shaping.pooled(x.reshape(self._side, self._side, -1), self._pool))


def _transposed(matrix: Tensor) -> Tensor:
    """Every file keeps the projection as transformers does, with a row for each input."""
    nn.require(not matrix.format.quantized, f"{matrix.name} is quantized")
    numbers = fetch(matrix.data).view(f"u{matrix.format.size}").reshape(matrix.shape).T
    return replace(matrix, shape=numbers.shape, data=numbers.ravel().view(np.uint8), mapping=None)


@converts_projector("gemma3", "Gemma3ForConditionalGeneration")
def convert(model: Checkpoint) -> None:
    whole = model.config
    model.config = model.config.section("vision_config")
    config = model.config
    processor = hugging_face.processor(model)
    config.assume(hidden_size=768, intermediate_size=3072, num_hidden_layers=12, num_attention_heads=12)
    config.assume(image_size=224, patch_size=16)
    config.require(hidden_act="gelu_pytorch_tanh")
    size = config.count("image_size")
    processor.require(resample=2, size={"height": size, "width": size}, do_pan_and_scan=False)
    hugging_face.describe_tower(model, processor, colours.HALVES)
    pool = size // config.count("patch_size") // math.isqrt(whole.count("mm_tokens_per_image", 256))
    model.metadata |= {"use_gelu": True, "vision.projector.scale_factor": pool}
    model.rename(r"^(model\.)?vision_tower\.(vision_model\.)?", "vision_tower.vision_model.")
    model.rename(r"^model\.(?=multi_modal_projector\.)", "")
    model.drop(r"^(?!vision_tower\.|multi_modal_projector\.)|\.vision_model\.head\.")
    model.compute(r"_soft_emb_norm\.", lambda gain: gain + 1)
    # A tensor with four axes is never quantized, so it can be transposed at load.
    model.split(r"_projection_weight$", {"_projection.weight": lambda matrix: matrix[None, None]})


@from_ollama("gemma3", "gemma3")
def translate(file: Translation) -> None:
    ollama.describe_colours(file, colours.HALVES)
    if file.has("mm.tokens_per_image"):
        c = Config(file.metadata, "clip")
        side = c.count("vision.image_size") // c.count("vision.patch_size")
        file.set("vision.projector.scale_factor", side // math.isqrt(c.count("mm.tokens_per_image")))
    ollama.rename_layers(file)
    file.rename(r"^v\.(patch|position)_embedding\.", r"v.\1_embd.")
    file.rename(r"^v\.post_layernorm\.", "v.post_ln.")
    file.rename(r"^mm\.mm_", "mm.")
