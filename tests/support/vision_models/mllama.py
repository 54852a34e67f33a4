import numpy as np
import torch
import transformers
from transformers.models.mllama import processing_mllama

from support import tiny
from support.variants import LLAMA, LLAMA3
from support.vision_models import VisionVariant, template, text_config

IMAGE = "<|image|>"


def _config(tokenizer):
    size = tokenizer.convert_tokens_to_ids(IMAGE)  # the first that the head lacks
    text = {"num_hidden_layers": 4, "cross_attention_layers": [1, 2], "rope_parameters": LLAMA3}
    layers = {"num_hidden_layers": 3, "num_global_layers": 1, "intermediate_layers_indices": [1, 2]}
    sizes = {"hidden_size": 64, "intermediate_size": 96, "attention_heads": 4, "vision_output_dim": 192}
    return {
        "text_config": text_config(LLAMA, **text, vocab_size=size),
        "vision_config": layers | sizes | {"image_size": 24, "patch_size": 4},
        "image_token_index": size,
    }


def _adjust(name, values):
    if name.endswith(("gate", "gate_attn", "gate_ffn")):
        return values.abs() + 0.5
    return values * 8 if "positional" in name else values


def _as_meta_has_it(variant, settings, folder):
    """transformers passes on what the vision layers give, not what they get, and lets text see images that follow."""
    model = tiny.save_model(variant, settings, folder)
    tower = model.model.vision_model
    seeing = {}
    tower.intermediate_layers_indices = [i - 1 for i in tower.intermediate_layers_indices]
    for i in settings["text_config"]["cross_attention_layers"]:
        layer = model.model.language_model.layers[i]
        layer.register_forward_pre_hook(lambda _, __, keywords: seeing.update(keywords), with_kwargs=True)
        layer.cross_attn.register_forward_hook(
            lambda _, __, result: (result[0] * seeing["full_text_row_masked_out_mask"][:, 0], *result[1:])
        )
    return model


def _inputs(tokenizer, image_processor, text, images):
    ids = tokenizer.encode(text)
    inputs = image_processor([images], return_tensors="pt")
    spans = processing_mllama.get_cross_attention_token_mask(ids, tokenizer.convert_tokens_to_ids(IMAGE))
    tiles = np.asarray(inputs.pop("num_tiles")).tolist()
    mask = processing_mllama.convert_sparse_cross_attention_mask_to_dense([spans], tiles, 4, len(ids))
    return {**inputs, "input_ids": torch.tensor([ids]), "cross_attention_mask": torch.tensor(mask)}


VARIANTS = {
    "mllama": VisionVariant(
        "MllamaForConditionalGeneration",
        [IMAGE],
        IMAGE,
        _config,
        lambda: transformers.MllamaImageProcessorPil(
            size={"height": 24, "width": 24},
            image_mean=transformers.image_utils.OPENAI_CLIP_MEAN,
            image_std=transformers.image_utils.OPENAI_CLIP_STD,
        ),
        _inputs,
        template(IMAGE),
        sizes=((70, 45), (19, 40)),
        adjust=_adjust,
        save=_as_meta_has_it,
        departure="llama.cpp lacks it.",
    )
}
