from dataclasses import replace
from functools import partial

import torch
import transformers

from support import vocabularies
from support.variants.dense import GEMMA3, GEMMA4
from support.vision_models import TOWER, VisionVariant, expanded, template, text_config

_LAYERS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
_LARGE = _LAYERS | {
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}


def _gemma3_config(tokenizer):
    tokenizer._set_model_specific_special_tokens(
        {"boi_token": "<start_of_image>", "image_token": "<image_soft_token>", "eoi_token": "<end_of_image>"}
    )
    return {
        "text_config": text_config(GEMMA3, layer_types=_LAYERS["layer_types"] * 3),
        "vision_config": TOWER | {"image_size": 32, "vision_use_head": False},
        "mm_tokens_per_image": 16,
        "image_token_index": tokenizer.image_token_id,
    }


def _gemma3_inputs(tokenizer, image_processor, text, images):
    processor = transformers.Gemma3Processor(image_processor, tokenizer, image_seq_length=16)
    return processor(text=text, images=images, return_tensors="pt")


def _gemma4_config(tokenizer, text, vision):
    return {
        "text_config": text_config(GEMMA4, **text),
        "vision_config": TOWER | {"num_key_value_heads": 4, "head_dim": 16, "position_embedding_size": 256} | vision,
        "image_token_id": tokenizer.convert_tokens_to_ids("<|image|>"),
    }


def _gemma4_inputs(tokenizer, image_processor, text, images):
    """Its processor cannot be made without torchvision, which only videos need."""
    seen = image_processor(images, return_tensors="pt")
    spelt = [f"<|image>{'<|image|>' * count}<image|>" for count in seen.pop("num_soft_tokens_per_image").tolist()]
    ids = expanded(tokenizer, text, "<|image|>", spelt)
    return {**seen, "input_ids": ids, "mm_token_type_ids": (ids == tokenizer.convert_tokens_to_ids("<|image|>")).int()}


def _gemma4_values(name, values):
    if name.endswith(("put_min", "put_max")):  # bounds that many numbers pass
        size = (0.2 if "o_proj" in name or "down_proj" in name else 1.2) * (1 + len(name) % 5 / 20)
        return torch.tensor(size if name.endswith("max") else -0.8 * size)
    if "std_" in name:
        return torch.linspace(0.5, 2, len(values)) if name.endswith("scale") else torch.linspace(-3, 3, len(values))
    return GEMMA4.adjust(name, values)


_GEMMA4 = VisionVariant(
    "Gemma4ForConditionalGeneration",
    ["<|image|>", "<|image>", "<image|>"],
    "<|image|>",
    partial(_gemma4_config, text={}, vision={"use_clipped_linears": True}),
    lambda: transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70),
    _gemma4_inputs,
    template("<|image|>"),
    plain_size=(120, 84),
    rescaled=True,  # older releases norm the rows after their projection, not before
    vocabulary=vocabularies.gemma,
    adjust=_gemma4_values,
)

VARIANTS = {
    "gemma3": VisionVariant(
        "Gemma3ForConditionalGeneration",
        ["<start_of_image>", "<image_soft_token>", "<end_of_image>"],
        "<start_of_image>",
        _gemma3_config,
        lambda: transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32}),
        _gemma3_inputs,
        template("<start_of_image>"),
        plain_size=(32, 32),
        vocabulary=vocabularies.gemma,
    ),
    "gemma4-small": _GEMMA4,
    "gemma4-large": replace(
        _GEMMA4, config=partial(_gemma4_config, text=_LARGE, vision={"standardize": True}), own_encoder=False
    ),
}


def _unified_config(tokenizer):
    vision = {"patch_size": 4, "mm_embed_dim": 96, "output_proj_dims": 96, "mm_posemb_size": 80}
    return _gemma4_config(tokenizer, _LARGE | {"sliding_window": 72}, {}) | {"vision_config": vision}


def _unified_inputs(tokenizer, image_processor, text, images):
    """Its own image processor needs torchvision. It merges each token's patches into one."""
    merging = transformers.Gemma4ImageProcessorPil(patch_size=12, pooling_kernel_size=1, max_soft_tokens=70)
    return _gemma4_inputs(tokenizer, merging, text, images)


UNIFIED = replace(
    _GEMMA4, model_class="Gemma4UnifiedForConditionalGeneration", config=_unified_config, inputs=_unified_inputs
)
