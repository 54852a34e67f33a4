"""transformers has DeepSeek-OCR as Unlimited-OCR, which adds only a window over replies, and saves the same names."""

import json

import transformers
from transformers.models.deepseek_ocr2.image_processing_pil_deepseek_ocr2 import get_optimal_tiled_canvas

from support import tiny
from support.variants import LLAMA
from support.variants.experts import OCR_EXPERTS
from support.vision_models import VisionVariant, expanded, template, text_config

_WHOLE = 48
_TILE = 32
_PATCH = 4
_TILES = (2, 9)
_TEXT = OCR_EXPERTS | {"first_k_dense_replace": 1, "num_key_value_heads": 4}


def _config(tokenizer):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sam = {"image_size": _WHOLE, "patch_size": _PATCH, "window_size": 5, "global_attn_indexes": [1], "mlp_dim": 96}
    return {
        "text_config": text_config(LLAMA, **_TEXT),
        "vision_config": {
            "sam_config": sizes | sam | {"output_channels": 32, "downsample_channels": [32, 64]},
            "encoder_config": sizes | {"intermediate_size": 256, "image_size": 42, "patch_size": 14},
        },
        "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
    }


def _adjust(name, values):
    return values * (values.shape[-1] / values[0].numel()) ** 0.5 if "conv" in name else values


def _save(variant, settings, folder):
    model = tiny.save_model(variant, settings, folder)
    sam, clip = (settings["vision_config"][key] for key in ("sam_config", "encoder_config"))
    names = {"hidden_size": "width", "num_hidden_layers": "layers", "num_attention_heads": "heads"}
    towers = {
        name: {names.get(key, key): value for key, value in tower.items()}
        for name, tower in (("sam_vit_b", sam), ("clip-l-14-224", clip))
    }
    config = {"language_config": settings["text_config"] | {"use_mla": False}, "vision_config": {"width": towers}}
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["DeepseekOCRForCausalLM"]}))
    return model


def _inputs(tokenizer, image_processor, text, images):
    inputs = dict(image_processor(images, return_tensors="pt"))
    counts = inputs["num_local_patches"].tolist()
    tile = image_processor.tile_size
    grids = [get_optimal_tiled_canvas(image.size[::-1], (tile, tile), *_TILES) for image in images]
    side, whole = (size // _PATCH // 4 for size in (tile, image_processor.size["height"]))
    tiled = [bool(count) * rows * side * (columns * side + 1) for count, (columns, rows) in zip(counts, grids)]
    ids = expanded(tokenizer, text, "<image>", ["<image>" * (n + whole * (whole + 1) + 1) for n in tiled])
    return inputs | {"input_ids": ids, "num_local_patches": counts, "patches_grid": grids, "use_cache": False}


VARIANTS = {
    "deepseek-ocr": VisionVariant(
        "UnlimitedOcrForConditionalGeneration",
        ["<image>"],
        "<image>\n",
        _config,
        # Unlimited-OCR's own needs torchvision. This one differs from it only in its defaults.
        lambda: transformers.DeepseekOcr2ImageProcessorPil(
            size={"height": _WHOLE, "width": _WHOLE}, tile_size=_TILE, max_patches=_TILES[1]
        ),
        _inputs,
        template("<image>\n"),
        sizes=((60, 31), (21, 30)),
        adjust=_adjust,
        save=_save,
        departure="llama.cpp fixes the sizes of the images and the depth of SAM.",
    )
}
