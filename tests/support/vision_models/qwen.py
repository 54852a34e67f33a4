from dataclasses import replace

import torch
import transformers

from support import vocabularies
from support.variants import LONG, recurrent
from support.variants.qwen_vl import EXPERTS, TOWER, TOWER3, text_config
from support.vision_models import VisionVariant

_TOKENS = _START, _PAD, _END = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% if message.content is string %}"
    "{{ message.content }}{% else %}{% for part in message.content %}"
    f"{{{{ '{_START}{_PAD}{_END}' if part.type == 'image' else part.text }}}}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def _config(text, tower):
    def config(tokenizer):
        names = ("vision_start_token_id", "image_token_id", "vision_end_token_id")
        ids = dict(zip(names, tokenizer.convert_tokens_to_ids(_TOKENS)))
        return {"text_config": text | {"max_position_embeddings": LONG}, "vision_config": dict(tower), **ids}

    return config


def _inputs(tokenizer, image_processor, text, images):
    """The processor itself cannot be made without torchvision."""
    pixels = image_processor(images, return_tensors="pt") if images else {}
    counts = (pixels["image_grid_thw"].prod(1) // 4).tolist() if images else []
    first, *rest = text.split(_PAD)
    text = first + "".join(_PAD * count + after for count, after in zip(counts, rest, strict=True))
    ids = torch.tensor([tokenizer.encode(text)])
    return {"input_ids": ids, "mm_token_type_ids": (ids == tokenizer.convert_tokens_to_ids(_PAD)).int(), **pixels}


def _vision_model(model_class, text, tower, patch, **colours):
    side = 2 * patch
    return VisionVariant(
        model_class,
        list(_TOKENS),
        "".join(_TOKENS),
        _config(text, tower),
        lambda: transformers.Qwen2VLImageProcessorPil(
            size={"shortest_edge": 4 * side**2, "longest_edge": 60 * side**2}, patch_size=patch, **colours
        ),
        _inputs,
        _TEMPLATE,
        sizes=((170, 145), (60, 200)),  # of several windows, not all whole
        plain_size=(6 * side, 5 * side) if patch == 14 else (96, 96),  # older llama.cpp resizes positions otherwise
        vocabulary=vocabularies.answering,
        adjust=lambda name, values: values / (6 * patch) ** 0.5 if values.ndim == 5 else values,
    )


def _third(model_class, text, tower=TOWER3):
    return _vision_model(model_class, text, tower, 16, image_mean=[0.5] * 3, image_std=[0.5] * 3)


_QWEN2 = text_config([2, 3, 3])
_QWEN3 = text_config([8, 4, 4], head_dim=32, num_hidden_layers=3)
_UNTAPPED = TOWER3 | {"deepstack_visual_indexes": []}


def _hybrid(name):
    return text_config([2, 1, 1]) | recurrent.VARIANTS[name].config


VARIANTS = {
    "qwen2.5vl": _vision_model(
        "Qwen2_5_VLForConditionalGeneration", _QWEN2, TOWER | {"fullatt_block_indexes": [1]}, 14
    ),
    "qwen3vl": _third("Qwen3VLForConditionalGeneration", _QWEN3),
    "qwen3.5": replace(_third("Qwen3_5ForConditionalGeneration", _hybrid("qwen35"), _UNTAPPED), own_encoder=False),
}
# These differ too little from the others to need all their tests.
RELATIVES = {
    "qwen2vl": _vision_model(
        "Qwen2VLForConditionalGeneration",
        _QWEN2,
        {"depth": 2, "embed_dim": 32, "hidden_size": 64, "mlp_ratio": 3, "num_heads": 2},
        14,
    ),
    "qwen3vlmoe": _third("Qwen3VLMoeForConditionalGeneration", _QWEN3 | EXPERTS),
    "qwen3.5moe": _third("Qwen3_5MoeForConditionalGeneration", _hybrid("qwen35moe"), _UNTAPPED),
}
