import transformers

from support import vocabularies
from support.variants import LLAMA, LONG
from support.vision_models import VisionVariant, template


def _config(tokenizer):
    text = LLAMA.config | {"model_type": "llama", "max_position_embeddings": LONG, "vocab_size": vocabularies.SIZE}
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    return {
        "text_config": text | {"pad_token_id": 0},
        "vision_config": sizes | {"image_size": 34, "patch_size": 4},
        "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
        "pad_token_id": 0,
    }


def _inputs(tokenizer, image_processor, text, images):
    processor = transformers.Idefics3Processor(image_processor, tokenizer, image_seq_len=16)
    return processor(text=text, images=images, return_tensors="pt")


VARIANTS = {
    "smolvlm": VisionVariant(
        "Idefics3ForConditionalGeneration",
        ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
        + [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)],
        "<image>",
        _config,
        lambda: transformers.Idefics3ImageProcessorPil(size={"longest_edge": 68}, max_image_size={"longest_edge": 34}),
        _inputs,
        template("<image>"),
        plain_size=(68, 68),
        plain_rows=64,
        vocabulary=lambda folder: vocabularies.byte_level(folder, vocabularies.CORPUS + ["\n\n"] * 20),  # for llama.cpp
    )
}
