"""Tiny random vision models. Each module here has a dict `VARIANTS`, whose entries join all of tests/vision.

model = vision_model("smolvlm")
model.folder, model.gguf, model.projector   # as transformers saved it, and as puna converted it to F32
model.prompt, model.images                  # a text with two placeholders, and two images of different shapes
model.expected                              # the oracle's logits for them
"""

import copy
import io
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import puna
from support import llama_cpp, relative_error, tiny, vocabularies
from support.variants import LONG, Variant, discover

TOWER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4, "patch_size": 4}


@dataclass(frozen=True)
class VisionVariant:
    model_class: str
    tokens: list[str]  # The control tokens that images add to the vocabulary.
    placeholder: str
    config: Callable  # Makes the whole config from the tokenizer. Give it a context of 1024 or more.
    image_processor: Callable  # Makes the processor, in its Pillow variant.
    # Makes the keywords of the model's `forward` from the tokenizer, the image processor, a text and its images.
    inputs: Callable
    template: str  # The family's chat template, or as much of it as bears on images.
    # The sizes of the two images, width first. Neither should be the encoder's own.
    sizes: tuple = ((70, 45), (33, 90))
    least_size: tuple = (1, 1)  # The size of an image that transformers takes.
    # The size of an image that llama.cpp does not resize, or resizes as transformers does.
    plain_size: tuple | None = None
    plain_rows: int | None = None  # How many of its first rows to compare, if llama.cpp resizes it for the others.
    rescaled: bool = False  # Whether llama.cpp's rows have the right directions, but other lengths.
    vocabulary: Callable = vocabularies.byte_level
    adjust: Callable | None = None  # As in `support.variants`.
    idle: str = r"\.attn_k\.bias$"  # A pattern for the projector's tensors that have too little effect.
    # For a class that transformers lacks: from the config, the shape of each tensor. Its oracle is llama.cpp.
    shapes: Callable | None = None
    # For a class that transformers has under another name or in parts: takes the place of `tiny.save_model`.
    save: Callable | None = None
    departure: str = ""  # Why llama.cpp is no oracle, if it is not.
    own_encoder: bool = True  # If another variant has the same, its files are not tested again.


def text_config(variant, **changes):
    """The settings of one of `support.variants`, as the language model of a vision model."""
    usual = {"max_position_embeddings": LONG, "vocab_size": vocabularies.SIZE, "pad_token_id": 0}
    return copy.deepcopy(variant.config) | usual | changes


def template(placeholder):
    """A chat template that writes this for an image."""
    return (
        "{% for message in messages %}{{ message.role }}:{% if message.content is string %} {{ message.content }}"
        "{% else %}{% for part in message.content %}"
        f"{{{{ '{placeholder}' if part.type == 'image' else part.text }}}}"
        "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )


def expanded(tokenizer, text, placeholder, spelt):
    """The ids of a text in which each placeholder is replaced by the next of these texts."""
    first, *rest = text.split(placeholder)
    whole = first + "".join(image + after for image, after in zip(spelt, rest, strict=True))
    return tokenizer(whole, return_tensors="pt").input_ids


def picture(width, height, seed=0):
    """Smooth colours with some noise, so that both its layout and its resizing matter."""
    random = np.random.default_rng(seed)
    smooth = Image.fromarray(random.integers(0, 224, (4, 5, 3), np.uint8)).resize((width, height))
    return Image.fromarray(np.asarray(smooth).clip(0, 223) + random.integers(0, 32, (height, width, 3), np.uint8))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


class Model:
    def __init__(self, variant):
        self.variant = variant
        self.image_processor = variant.image_processor()
        self.tokenizer = variant.vocabulary(Path(tempfile.mkdtemp(dir=tiny.scratch())))
        self.tokenizer.add_tokens(variant.tokens, special_tokens=True)
        self.tokenizer.chat_template = variant.template
        self.folder = Path(tempfile.mkdtemp(dir=tiny.scratch()))
        settings = variant.config(self.tokenizer)
        self.tokenizer.save_pretrained(self.folder)
        self.image_processor.save_pretrained(self.folder)
        torch.manual_seed(0)
        plain = Variant(variant.model_class, None, settings, shapes=variant.shapes, adjust=variant.adjust)
        save = variant.save or (tiny.save_shapes if variant.shapes else tiny.save_model)
        self.model = save(plain, settings, self.folder)
        self.gguf, self.projector = puna.convert(self.folder, self.folder.with_suffix(".gguf"), "f32")
        self.prompt = f"Why is {variant.placeholder} the sky blue?\n{variant.placeholder}Because air scatters light."
        self.images = [picture(*size, seed) for seed, size in enumerate(variant.sizes)]

    @cached_property
    def expected(self):
        """The oracle's logits: of every token from transformers, or of the last from llama.cpp."""
        if not self.model:
            return self.from_llama_cpp(self.prompt, self.images)["logits"][None]
        return self.reference(self.prompt, self.images)

    def error(self, loaded):
        """The error of a loaded model's logits. The model is closed afterwards."""
        with loaded:
            return relative_error(loaded.logits(self.prompt, images=self.images)[-len(self.expected) :], self.expected)

    def inputs(self, text, images):
        return self.variant.inputs(self.tokenizer, self.image_processor, text, images)

    def reference(self, text, images):
        with torch.no_grad():
            return self.model(**self.inputs(text, images)).logits[0].numpy()

    def from_llama_cpp(self, text, images):
        return llama_cpp.seen(self.gguf, self.projector, text.replace(self.variant.placeholder, "<__media__>"), images)


VARIANTS = discover(__name__, __path__)


@cache
def vision_model(name):
    return Model(VARIANTS[name])
