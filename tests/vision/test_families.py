"""Each vision family from pixels to logits, against transformers and against llama.cpp reading puna's files."""

import copy
import re

import numpy as np
import pytest
import torch
from support import relative_error, worst_row_error
from support.edits import arrays, disturbed, loaded_with
from support.sweeps import sweep
from support.vision_models import VARIANTS, picture, vision_model

import puna
from puna.gguf import read

ENCODERS = [name for name, variant in VARIANTS.items() if variant.own_encoder]
each_encoder = pytest.mark.parametrize("name", sweep(ENCODERS, quick=["smolvlm"]))
IN_TRANSFORMERS = [name for name, variant in VARIANTS.items() if not variant.shapes]


@pytest.mark.parametrize("device", sweep(["cpu", "reference"], quick=["cpu"]))
@pytest.mark.parametrize("name", VARIANTS)
def test_puna_agrees_with_the_oracle(name, device):
    assert vision_model(name).error(puna.load(vision_model(name).gguf, device=device)) < 1e-3


@pytest.mark.parametrize("name", sweep(IN_TRANSFORMERS, quick=["smolvlm", "qwen3vl"]))
def test_images_of_awkward_shapes(name):
    model = vision_model(name)
    with puna.load(model.gguf) as loaded:
        for size in [model.variant.least_size, (500, 9), (31, 257), (301, 299)]:
            text = f"{model.variant.placeholder}What is this?"
            images = [picture(*size)]
            assert relative_error(loaded.logits(text, images=images), model.reference(text, images)) < 1e-3, size


@pytest.mark.parametrize("name", IN_TRANSFORMERS)
def test_a_conversation_has_the_processors_tokens(name):
    model = vision_model(name)
    first, second = ({"type": "image", "image": image} for image in model.images)
    messages = [
        {"role": "user", "content": [first, {"type": "text", "text": "Why is the sky blue?"}]},
        {"role": "assistant", "content": "Air scatters light."},
        {"role": "user", "content": [{"type": "text", "text": "And\n"}, second, {"type": "text", "text": "\nthis?"}]},
    ]
    text = model.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    text = text.removeprefix(model.tokenizer.bos_token or "")  # the processor adds it
    with puna.load(model.gguf) as loaded:
        ours = loaded._runtime.prompts.history([*messages, {"role": "user", "content": "?"}])
        tokens = np.array(loaded.chat_tokens(messages))
    theirs = model.inputs(text, model.images)["input_ids"][0].numpy()
    assert len(tokens) == len(theirs)
    for placeholder in ours.placeholders:
        tokens[placeholder.start : placeholder.end] = theirs[placeholder.start]
    assert tokens.tolist() == theirs.tolist()


@pytest.mark.parametrize("name", [name for name in ENCODERS if not VARIANTS[name].departure])
def test_llama_cpp_encodes_the_same_from_punas_files(name):
    model = vision_model(name)
    text = f"{model.variant.placeholder}Why?"
    image = picture(*model.variant.plain_size)
    theirs = model.from_llama_cpp(text, [image])["rows"]
    with puna.load(model.gguf) as loaded:
        loaded.logits(text, images=[image])
        (encoded,) = loaded._runtime.engine._scheduler.runner.encoder_runner._cache.values()
    assert encoded.rows.shape == theirs.shape
    rows = slice(model.variant.plain_rows)
    ours = encoded.rows[rows]
    theirs = theirs[rows]
    if model.variant.rescaled:
        ours, theirs = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (ours, theirs))
    assert relative_error(ours, theirs) < 3e-3  # its GELU and its convolutions have 16 bits


@each_encoder
def test_disturbing_any_one_tensor_is_noticed(name):
    model = vision_model(name)
    random = np.random.default_rng(0)
    tensors = arrays(model.projector)
    for key in {re.sub(r"blk\.\d+", "", key): key for key in reversed(tensors)}.values():
        if not re.search(model.variant.idle, key):
            loaded = loaded_with(model.gguf, tensors={key: disturbed(tensors[key], random)}, edited=model.projector)
            assert model.error(loaded) > 1e-3, key


def in_eight_bits(x):
    blocks = x.reshape(-1, 32)
    steps = blocks.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
    return ((blocks / steps).round() * steps).reshape(x.shape)


def rounding(model):
    """A copy of one of transformers' models that rounds its matrices, and what they multiply, as Q8_0 does."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding) and module.weight.shape[1] % 32 == 0:
            module.weight.data = in_eight_bits(module.weight.data)
            if isinstance(module, torch.nn.Linear):
                module.register_forward_pre_hook(lambda _, inputs: in_eight_bits(*inputs))
    return model


@pytest.mark.parametrize("name", sweep(IN_TRANSFORMERS, quick=["smolvlm"]))
def test_eight_bits_cost_no_more_than_the_same_rounding_in_transformers(name, tmp_path):
    """Random models differ twofold in how they magnify rounding, and a few tokens far more, so no one bound suits."""
    model = vision_model(name)
    path, projector = puna.convert(model.folder, tmp_path / "small.gguf", "q8_0")
    assert "Q8_0" in {tensor.format.name for tensor in read(projector).tensors.values()}
    with puna.load(path, threads=1) as loaded, torch.no_grad():
        ours = loaded.logits(model.prompt, images=model.images)
        theirs = rounding(model.model)(**model.inputs(model.prompt, model.images)).logits[0].numpy()
    for error in (relative_error, worst_row_error):
        assert error(ours, model.expected) < 1.5 * error(theirs, model.expected)


@each_encoder
def test_damaged_settings_are_refused_or_harmless(name):
    model = vision_model(name)

    def outcome(key, wrong):
        """The logits, or the message of a refusal."""
        edits = {"metadata": {key: wrong}, "edited": model.projector, "projector": model.projector}
        try:
            with loaded_with(model.gguf, **edits) as loaded:
                logits = loaded.logits(model.variant.placeholder, images=model.images[:1])
        except puna.PunaError as error:
            return str(error)
        assert np.isfinite(logits).all(), (key, wrong)
        return logits

    sound = outcome("general.name", "x")
    assert isinstance(sound, np.ndarray)
    for key, value in read(model.projector).metadata.items():
        if not key.startswith("clip."):
            continue
        if isinstance(result := outcome(key, "x"), np.ndarray):
            assert np.array_equal(result, sound), key  # so nothing reads it
            continue
        assert isinstance(value, str) or key in result
        for wrong in [None, 0, 1, 2**31] + ([value + 1] if type(value) is int else []):
            outcome(key, wrong)
