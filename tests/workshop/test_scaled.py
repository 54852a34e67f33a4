"""Converting FP8, MXFP4 and NVFP4 checkpoints."""

import json
import re
import shutil
from functools import partial

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import llama_cpp, relative_error
from support.tiny import tiny
from transformers.integrations.mxfp4 import FP4_VALUES

import puna

E4M3 = torch.float8_e4m3fn
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def compressed(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8} | weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def spread(scales, block, shape):
    return torch.kron(scales.float().contiguous(), torch.ones(block))[: shape[0], : shape[1]]


def fp8(weight, block=None, ending="weight_scale", type=E4M3, stored=lambda scales: scales):
    """Like the next two, it gives a module's tensors and the weights that they stand for."""
    block = [size or whole for size, whole in zip(block or (0, 0), weight.shape)]
    scales = 2.0 ** torch.randint(-9, -6, [-(-whole // size) for whole, size in zip(weight.shape, block)])
    codes = (weight / spread(scales, block, weight.shape)).clamp(-448, 448).to(type)
    parts = {"weight": codes, ending: stored(scales), "input_scale": torch.tensor(0.1)}
    return parts, codes.float() * spread(scales, block, weight.shape)


def fp4(weight, scales):
    codes = torch.randint(16, weight.shape, dtype=torch.uint8)
    values = torch.tensor(FP4_VALUES)[codes.long()] * scales.float().repeat_interleave(
        weight.shape[1] // scales.shape[1], 1
    )
    return codes[:, 0::2] | codes[:, 1::2] << 4, values


def nvfp4(weight, modelopt=True):
    scales = (100 + 300 * torch.rand(len(weight), weight.shape[1] // 16)).to(E4M3)
    (pairs, values) = fp4(weight, scales)
    factor = weight.std() / (500 + 500 * torch.rand(()))
    theirs = {"weight": pairs, "weight_scale_2": factor, "input_scale": factor * 2}
    others = {"weight_packed": pairs, "weight_global_scale": 1 / factor[None], "input_global_scale": 2 / factor[None]}
    return {"weight_scale": scales} | (theirs if modelopt else others), values * factor


def mxfp4(weight):
    powers = torch.randint(-7, -4, (len(weight), weight.shape[1] // 32))
    pairs, values = fp4(weight, 2.0**powers)
    return {"weight_packed": pairs, "weight_scale": (powers + 127).to(torch.uint8)}, values


def save(model, folder, tensors, stated=None):
    """In two shards that part weights from their scales."""
    shutil.copytree(model.folder, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": stated}))
    places = {name: f"model-0000{1 + ('scale' in name or 'norm' in name)}-of-00002.safetensors" for name in tensors}
    for shard in set(places.values()):
        save_file({name: x.contiguous() for name, x in tensors.items() if places[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def quantized(model, quantize):
    torch.manual_seed(0)
    plain = load_file(model.folder / "model.safetensors")
    packed = {}
    for name, weight in plain.items():
        if (
            re.search(r"(_proj(_\w+)?|lm_head|\.w[123])\.weight$", name)
            and weight.ndim == 2
            and not weight.shape[1] % 32
        ):
            parts, plain[name] = quantize(weight)
            packed |= {name.removesuffix("weight") + ending: part for ending, part in parts.items()}
        else:
            packed[name] = weight
    return packed, plain


def converted(folder, type=None):
    puna.convert(folder, folder / "model.gguf", type)
    return folder / "model.gguf"


def both(model, quantize, stated, tmp_path):
    packed, plain = quantized(model, quantize)
    return converted(save(model, tmp_path / "a", packed, stated)), converted(save(model, tmp_path / "b", plain))


def weights(path):
    """As the gguf package decodes them, times their second scales."""
    found = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    for name in [name for name in found if name.endswith(".input_scale")]:
        stem = name.removesuffix("input_scale")
        _ = found.pop(name)
        matrices = found[stem + "weight"]
        found[stem + "weight"] = matrices * found.pop(stem + "scale").reshape(*matrices.shape[:-2], 1, 1)
    return found


@pytest.mark.parametrize(
    ("quantize", "stated"),
    [
        (partial(fp8, stored=torch.squeeze), {"quant_method": "modelopt", "quant_algo": "FP8"}),
        (partial(fp8, type=torch.float8_e5m2), {"quant_method": "fp8"}),
        (partial(fp8, block=(1, 0), stored=torch.Tensor.bfloat16), compressed("float-quantized", strategy="channel")),
        (partial(fp8, block=(1, 0), stored=torch.ravel), {"quant_method": "fbgemm_fp8"}),
        (partial(fp8, block=(24, 20)), compressed("float-quantized", block_structure=[24, 20])),
        (
            partial(fp8, block=(24, 20), ending="weight_scale_inv"),
            {"quant_method": "fp8", "weight_block_size": [24, 20]},
        ),
        (
            partial(fp8, block=(1, 32), stored=lambda scales: (scales.log2() + 127).to(torch.uint8)),
            compressed("mxfp8-quantized", strategy="group", group_size=32),
        ),
    ],
)
def test_fp8_becomes_the_numbers_it_stands_for(quantize, stated, tmp_path):
    np.testing.assert_equal(*map(weights, both(tiny("mixtral"), quantize, stated, tmp_path)))


@pytest.mark.parametrize("name", ["llama", "phi3", "qwen3moe", "deepseek2"])
@pytest.mark.parametrize(
    ("quantize", "stated", "type"),
    [
        (nvfp4, MODELOPT, "NVFP4"),
        (partial(nvfp4, modelopt=False), compressed("nvfp4-pack-quantized", num_bits=4), "NVFP4"),
        (mxfp4, compressed("mxfp4-pack-quantized", num_bits=4), "MXFP4"),
    ],
)
def test_fp4_is_repacked_without_loss(name, quantize, stated, type, tmp_path):
    """These families reorder rows, split fused matrices, stack experts and transpose."""
    small, large = both(tiny(name, wide=True), quantize, stated, tmp_path)
    ours = weights(small)
    expected = weights(large)
    types = puna.show(small).tensors
    assert ours.keys() == expected.keys()
    for key in ours:
        np.testing.assert_allclose(ours[key], expected[key], rtol=1e-6)
    assert {t.type for key, t in types.items() if re.search(r"(attn_output|ffn_(up|down)\w*)\.weight", key)} == {type}


def test_a_stated_type_widens_fp4_and_a_family_keeps_its_own_scales(tmp_path):
    expected = weights(both(tiny("gemma3n", wide=True), nvfp4, MODELOPT, tmp_path)[1])
    ours = weights(converted(tmp_path / "a", "f32"))
    assert ours.keys() == expected.keys() and all(np.allclose(ours[key], expected[key], 1e-6, 0) for key in ours)
    assert {tensor.type for tensor in puna.show(tmp_path / "a" / "model.gguf").tensors.values()} == {"F32"}


def test_nvfp4_runs_here_and_in_llama_cpp(tmp_path):
    model = tiny("llama", wide=True)
    packed, plain = quantized(model, nvfp4)
    folder = save(model, tmp_path / "a", packed)  # ModelOpt used to leave config.json as it was
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    small = converted(folder)
    large = converted(save(model, tmp_path / "b", plain))
    ours, expected = (puna.load(path, device="reference").logits(model.tokens) for path in (small, large))
    assert relative_error(ours, expected) < 1e-3  # as for any two models with an F16 cache
    assert relative_error(llama_cpp.logits(small, model.tokens), expected) < 0.05  # it rounds activations to 8 bits


@pytest.mark.parametrize(
    ("stated", "named"),
    [
        ({"quant_method": "awq"}, "'awq'"),
        (MODELOPT | {"quant_algo": "NVFP4_AWQ"}, "'NVFP4_AWQ'"),
        (MODELOPT | {"quantized_layers": {"a": {"quant_algo": "INT8_SQ"}}}, "'INT8_SQ'"),
        (compressed("pack-quantized"), "'pack-quantized'"),
        (compressed("naive-quantized", type="int"), "8-bit 'int'"),
        (compressed("float-quantized", symmetric=False), "zero points"),
        (compressed("float-quantized") | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed("float-quantized") | {"sparsity_config": {"format": "sparse-bitmask"}}, "'sparse-bitmask'"),
    ],
)
def test_other_schemes_are_refused_by_name(stated, named, tmp_path):
    with pytest.raises(puna.UnsupportedError, match=named):
        converted(save(tiny("llama"), tmp_path / "a", {}, stated))


@pytest.mark.parametrize(
    ("quantize", "ending", "damage", "cause"),
    [
        (fp8, "weight_scale", lambda _: torch.ones(3, 2), "does not suit"),
        (fp8, "weight_scale", lambda x: x * torch.nan, "not finite"),
        (fp8, "weight_scale", lambda x: x.int(), "I32"),
        (fp8, "weight_scale", lambda _: None, "F8_E4M3"),
        (nvfp4, "weight_scale", lambda x: x[:, 1:], "does not suit"),
        (nvfp4, "weight_scale", lambda x: x.float(), "not MXFP4 or NVFP4"),
        (nvfp4, "weight_scale", lambda x: (-x.float()).to(E4M3), "negative"),
        (nvfp4, "weight_scale_2", lambda _: torch.ones(2), "one number"),
        (nvfp4, "weight_scale_2", lambda x: x * torch.inf, "usable"),
        (nvfp4, "weight_scale_2", lambda _: None, "lacks"),
    ],
)
def test_damage_is_refused(quantize, ending, damage, cause, tmp_path):
    model = tiny("llama", wide=True)
    name = f"model.layers.0.mlp.up_proj.{ending}"
    packed = quantized(model, quantize)[0]
    packed[name] = damage(packed[name])
    with pytest.raises(puna.PunaError, match=cause):
        converted(save(model, tmp_path / "a", {key: x for key, x in packed.items() if x is not None}, MODELOPT))
    assert not (tmp_path / "a" / "model.gguf").exists()
