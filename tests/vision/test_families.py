"""Each vision family from pixels to logits, against transformers and against llama.cpp reading puna's files."""

import re

import numpy as np
import pytest
from support import relative_error
from support.edits import loaded_with
from support.sighted import VARIANTS, picture, sighted

import puna
from puna.gguf import read

ENCODERS = [name for name, variant in VARIANTS.items() if variant.own_encoder]
each_encoder = pytest.mark.parametrize("name", ENCODERS)
IN_TRANSFORMERS = [name for name, variant in VARIANTS.items() if not variant.shapes]


def error(model, loaded):
    with loaded:
        return relative_error(loaded.logits(model.prompt, images=model.images)[-len(model.expected) :], model.expected)


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("name", VARIANTS)
def test_puna_agrees_with_the_oracle(name, device):
    assert error(sighted(name), puna.load(sighted(name).gguf, device=device)) < 1e-3


@pytest.mark.parametrize("name", IN_TRANSFORMERS)
def test_images_of_awkward_shapes(name):
    model = sighted(name)
    with puna.load(model.gguf) as loaded:
        for size in [model.variant.least_size, (500, 9), (31, 257), (301, 299)]:
            text, images = f"{model.variant.placeholder}What is this?", [picture(*size)]
            assert relative_error(loaded.logits(text, images=images), model.reference(text, images)) < 1e-3, size


@pytest.mark.parametrize("name", IN_TRANSFORMERS)
def test_a_conversation_has_the_processors_tokens(name):
    model = sighted(name)
    first, second = ({"type": "image", "image": image} for image in model.images)
    messages = [
        {"role": "user", "content": [first, {"type": "text", "text": "Why is the sky blue?"}]},
        {"role": "assistant", "content": "Air scatters light."},
        {"role": "user", "content": [{"type": "text", "text": "And\n"}, second, {"type": "text", "text": "\nthis?"}]},
    ]
    text = model.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    text = text.removeprefix(model.tokenizer.bos_token or "")  # the processor adds it
    with puna.load(model.gguf) as loaded:
        ours = loaded._prompts.history([*messages, {"role": "user", "content": "?"}])
        tokens = np.array(loaded.chat_tokens(messages))
    theirs = model.inputs(text, model.images)["input_ids"][0].numpy()
    assert len(tokens) == len(theirs)
    for inset in ours.insets:
        tokens[inset.start : inset.end] = theirs[inset.start]
    assert tokens.tolist() == theirs.tolist()


@pytest.mark.parametrize("name", [name for name in ENCODERS if not VARIANTS[name].departure])
def test_llama_cpp_encodes_the_same_from_punas_files(name):
    model = sighted(name)
    text, image = f"{model.variant.placeholder}Why?", picture(*model.variant.plain_size)
    theirs = model.from_llama_cpp(text, [image])["rows"]
    with puna.load(model.gguf) as loaded:
        loaded.logits(text, images=[image])
        (encoded,) = loaded._engine._scheduler.runner.viewer._latest.values()
    assert encoded.rows.shape == theirs.shape
    rows = slice(model.variant.plain_rows)
    assert relative_error(encoded.rows[rows], theirs[rows]) < 3e-3  # its GELU and its convolutions have 16 bits


@each_encoder
def test_disturbing_any_one_tensor_is_noticed(name):
    model, random = sighted(name), np.random.default_rng(0)
    tensors = read(model.projector).tensors
    for key in {re.sub(r"blk\.\d+", "", key): key for key in reversed(tensors)}.values():
        if not re.search(model.variant.idle, key):
            values = tensors[key].data.view(np.float32).reshape(tensors[key].shape)
            disturbed = values + random.choice(np.float32([-0.1, 0.1]), values.shape)
            loaded = loaded_with(model.gguf, tensors={key: disturbed}, edited=model.projector, threads=1)
            assert error(model, loaded) > 1e-3, key


@each_encoder
def test_eight_bit_weights_stay_close(name, tmp_path):
    model = sighted(name)
    path, projector = puna.convert(model.folder, tmp_path / "small.gguf", "q8_0")
    assert "Q8_0" in {tensor.format.name for tensor in read(projector).tensors.values()}
    assert error(model, puna.load(path)) < 0.05


@each_encoder
def test_damaged_settings_are_refused_or_harmless(name):
    model = sighted(name)
    settings = {"edited": model.projector, "projector": model.projector, "threads": 1}
    for key, value in read(model.projector).metadata.items():
        for wrong in [None, "x", 0, 1, 2**31] + ([value + 1] if type(value) is int else []):
            try:
                with loaded_with(model.gguf, {key: wrong}, **settings) as loaded:
                    loaded.logits(model.prompt, images=model.images)
            except puna.PunaError:
                pass
