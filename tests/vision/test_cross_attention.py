"""Cross-attention to images, as in Llama 3.2 Vision, where images are not part of the token sequence."""

import re

import numpy as np
import pytest
import torch
from support import relative_error
from support.blobs import Blob
from support.stepping import Stepper, assert_no_leak, bits, ids
from support.vision_models import picture, vision_model
from support.vision_models.mllama import IMAGE

import puna

IMAGES = [picture(*size, seed) for seed, size in enumerate([(20, 20), (70, 45), (20, 70), (44, 20)])]


@pytest.fixture(scope="module")
def model():
    return vision_model("mllama")


def test_text_sees_the_images_that_came_together_before_it(model):
    text = f"{IMAGE}{IMAGE}{IMAGE}Which is blue?{IMAGE} And this?"
    with puna.load(model.gguf) as loaded:
        assert relative_error(loaded.logits(text, images=IMAGES), model.reference(text, IMAGES)) < 1e-3


def test_text_alone_is_the_same_with_or_without_the_encoder(model):
    tokens = ids(40)
    options = {"max_tokens": 5}
    with torch.no_grad(), puna.load(model.gguf) as loaded:
        assert relative_error(loaded.logits(tokens), model.model(torch.tensor([tokens])).logits[0].numpy()) < 1e-3
    seeing = Stepper(model.gguf, projector=model.projector)
    text_only = Stepper(model.gguf)
    assert bits(seeing.generate(tokens, **options)) == bits(text_only.generate(tokens, **options))


def test_turns_that_add_or_change_an_image_keep_what_came_before(model):
    engine = Stepper(model.gguf, projector=model.projector)
    opening = f"Look.{IMAGE}Why is the sky blue?"
    length = engine.generate(opening, images=IMAGES[:1]).usage.prompt_tokens
    turns = [(f"{opening}{IMAGE}And this?", [IMAGES[0], image]) for image in IMAGES[1:]]
    turns += [(f"{opening}\nWhy?", IMAGES[:1]), (f"{turns[0][0]}\nWhy?", turns[0][1])]
    for text, images in turns:
        engine.runner.encoder_runner._cache.clear()
        reply = engine.generate(text, images=images)
        assert reply.usage.cached_tokens >= length
        assert len(engine.runner.encoder_runner._cache) == text.endswith("this?")  # only a new image was encoded
        assert bits(reply) == bits(engine.generate(text, images=images, cache=False))
    assert_no_leak(engine.kv_cache)


def test_choices_share_an_image(model):
    engine = Stepper(model.gguf, projector=model.projector)
    replies = [engine.generate(model.prompt, images=model.images, n=3, cache=cache) for cache in (True, False)]
    assert bits(replies[0]) == bits(replies[1])


def test_images_have_as_much_room_as_the_context(model):
    with puna.load(model.gguf, context=200) as loaded:
        assert np.isfinite(loaded.logits(f"{IMAGE}{IMAGE}Why?", images=IMAGES[:2])).all()
        with pytest.raises(puna.ContextError, match="image_tokens"):
            loaded.logits(f"{IMAGE}{IMAGE}Why?", images=IMAGES[1:3])
    with puna.load(model.gguf, context=200, image_tokens=80) as loaded:
        assert np.isfinite(loaded.logits(f"{IMAGE}{IMAGE}Why?", images=IMAGES[1:3])).all()


def test_ollamas_file_holds_both_parts_and_every_embedding(model, tmp_path):
    blob = Blob.of(model.gguf)
    encoder = Blob.of(model.projector)
    blob.keys.update(
        {key: value for key, value in encoder.keys.items() if re.match(r"vision\.(?!image_[ms][et])", key)}
    )
    blob.tensors.update(encoder.tensors)
    blob.tensors["token_embd.weight"] = model.model.get_input_embeddings().weight.detach().numpy()
    del blob.tensors["image_embd.weight"]
    blob.add_media_token()
    assert model.error(puna.load(blob.write(tmp_path, "mllama"))) < 1e-3
