"""What DeepSeek-OCR and Phi-4 need beyond the tests that every family takes."""

import math
import re

import numpy as np
import pytest
import safetensors.numpy
from support.blobs import Blob
from support.edits import loaded_with
from support.vision_models import picture, vision_model
from transformers.models.siglip2.image_processing_pil_siglip2 import get_image_size_for_max_num_patches

import puna
from puna import gguf
from puna.api.images import find_projector

# What Ollama's converter makes of the published names. It leaves the rest of each as it is.
_OLLAMA = {
    r"model\.vision_model(\.embeddings)?": "v",
    "_embedding": "_embd",
    r"transformer\.layers|blocks": "blk",
    r"model\.projector|model(?=\.(image_newline|view_seperator))": "mm",
    r"model\.sam_model": "s",
    r"patch_embed\.proj": "patch_embd",
    "pos_embed": "position_embd",
}


def test_ollamas_deepseek_ocr(tmp_path):
    model = vision_model("deepseek-ocr")
    blob = Blob.of(model.gguf)
    for name, values in safetensors.numpy.load_file(model.folder / "model.safetensors").items():
        for old, new in _OLLAMA.items():
            name = re.sub(old, new, name)
        if name.startswith(("v.", "mm.", "s.")):
            blob.tensors[name] = values
    blob.tensors["v.patch_embd.weight"] = np.zeros((64, 3, 14, 14))  # which nothing reads
    blob.drop(*(key for key in list(blob.keys) if re.match(r"rope|expert_(feed|shared|gating|weights)", key)))
    sizes = {"block_count": 2, "embedding_length": 64, "head_count": 4}
    blob.keys.update({f"{tower}.{key}": value for tower in ("vision", "sam") for key, value in sizes.items()})
    blob.keys.update({"vision.patch_size": 14, "vision.window_size": 5, "vision.preproc_tile_size": 32})
    assert model.error(puna.load(blob.write(tmp_path, "deepseekocr"))) < 1e-3


def test_llama_cpps_deepseek_ocr_says_that_nothing_turns():
    model = vision_model("deepseek-ocr")
    unturned = loaded_with(model.gguf, {"deepseek2-ocr.rope.dimension_count": 0}, projector=model.projector)
    assert model.error(unturned) < 1e-3
    with pytest.raises(puna.UnsupportedError, match="Unlimited-OCR"):
        loaded_with(model.gguf, {"deepseek2-ocr.attention.sliding_window": 128})


@pytest.mark.parametrize(("name", "least"), [("deepseek-ocr", 13), ("phi4", 1)])
def test_an_image_keeps_to_image_tokens(name, least):
    model = vision_model(name)
    for most in (1, 30):
        vision = find_projector(gguf.read(model.gguf), [model.projector], most).vision
        for size in [(1, 1), (900, 2), (50, 170), (300, 300)]:
            assert 0 < vision.preprocess(np.asarray(picture(*size))).parts[0].length <= max(most, least)


def test_phi4_sizes_images_as_siglip_2_does():
    model = vision_model("phi4")
    vision = find_projector(gguf.read(model.gguf), [model.projector], None).vision
    for size in np.random.default_rng(0).integers(1, 70, (300, 2)).tolist():
        allowed = min(max(16, math.prod(side // 4 for side in size)), 80)
        (view,) = vision.preprocess(np.zeros((*size, 3), np.uint8)).views
        assert view.shape[:2] == get_image_size_for_max_num_patches(*size, 4, allowed)
