import importlib
import sys
from functools import cache
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.image_utils import SizeDict

from support.variants.experts import LLAMA4
from support.vision_models import TOWER, VisionVariant, expanded, template, text_config

_SIZE = {"height": 32, "width": 32}
_TILES = 6


def _config(tokenizer):
    widths = dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 96)
    return {
        "text_config": text_config(LLAMA4, attention_chunk_size=24, floor_scale=8, interleave_moe_layer_step=5),
        "vision_config": TOWER | widths | {"image_size": 32, "intermediate_size": 256},
        "image_token_index": tokenizer.convert_tokens_to_ids("<|patch|>"),
    }


@cache
def processing():
    """transformers has this processor only for torchvision, of which it needs no more than padding."""
    functional = SimpleNamespace(pad=lambda x, padding, fill: torch.nn.functional.pad(x, padding[::2] + padding[1::2]))
    stand_in = SimpleNamespace(functional=functional)
    importlib.import_module("transformers.image_processing_backends")
    with mock.patch.dict(sys.modules, {"torchvision.transforms.v2": stand_in}):
        return importlib.import_module("transformers.models.llama4.image_processing_llama4")


def _resize(images, size, resample):
    image = Image.fromarray(images[0].permute(1, 2, 0).numpy()).resize((size.width, size.height), resample)
    return _tensor(image)[None]


def _tensor(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def _inputs(tokenizer, image_processor, text, images):
    """The processor's own steps, with Pillow's resizing and without its rounding to bfloat16."""
    steps = SimpleNamespace(resize=_resize, rescale_and_normalize=lambda images, *_: images / 127.5 - 1)
    seen = processing().Llama4ImageProcessor._preprocess(
        steps,
        [_tensor(image) for image in images],
        **dict.fromkeys(("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")),
        do_resize=True,
        size=SizeDict(**_SIZE),
        resample=Image.Resampling.BILINEAR,
        max_patches=_TILES,
        resize_to_max_canvas=False,
        disable_grouping=True,
        return_tensors="pt",
    )
    spelt = [transformers.Llama4Processor._prompt_split_image(None, grid, 16) for grid in seen["aspect_ratios"]]
    return {"pixel_values": seen["pixel_values"], "input_ids": expanded(tokenizer, text, "<|image|>", spelt)}


VARIANTS = {
    "llama4": VisionVariant(
        "Llama4ForConditionalGeneration",
        [
            f"<|{name}|>"
            for name in ["image", "patch", "image_start", "image_end", "tile_x_separator", "tile_y_separator"]
        ],
        "<|image|>",
        _config,
        lambda: transformers.ImageProcessingMixin(
            size=_SIZE, max_patches=_TILES, image_mean=[0.5] * 3, image_std=[0.5] * 3
        ),
        _inputs,
        template("<|image|>"),
        plain_size=(32, 32),
        plain_rows=1,  # llama.cpp gives a tile's rows column by column
    )
}
