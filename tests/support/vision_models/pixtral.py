import transformers

from support.variants import LLAMA
from support.vision_models import TOWER, VisionVariant, expanded, template, text_config


def _config(tokenizer):
    return {
        "text_config": text_config(LLAMA, model_type="mistral", sliding_window=None, rms_norm_eps=1e-2),
        "vision_config": TOWER | {"model_type": "pixtral", "image_size": 64, "hidden_act": "silu"},
        "image_token_index": tokenizer.convert_tokens_to_ids("[IMG]"),
    }


def _inputs(tokenizer, image_processor, text, images):
    """Its processor cannot be made without torchvision."""
    seen = image_processor(images, patch_size=8, return_tensors="pt")
    grids = (seen["image_sizes"] // 8).tolist()
    spelt = ["[IMG_BREAK]".join(["[IMG]" * columns] * rows) + "[IMG_END]" for rows, columns in grids]
    return {**seen, "input_ids": expanded(tokenizer, text, "[IMG]", spelt)}


VARIANTS = {
    "mistral3": VisionVariant(
        "Mistral3ForConditionalGeneration",
        ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "[IMG]",
        _config,
        lambda: transformers.PixtralImageProcessorPil(size={"longest_edge": 64}, patch_size=4),
        _inputs,
        template("[IMG]"),
        plain_size=(64, 8),  # one row, since llama.cpp counts the breaks among an image's rows
        least_size=(9, 1),  # transformers fails on an image of one token
        idle="img_break",
    )
}
