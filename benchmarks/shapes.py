"""Random models of real shapes, for timing what cannot be downloaded. Tracing a family lists its tensors."""

import math
import re
from dataclasses import dataclass, field, replace

import gguf
import numpy as np
from gguf.vocab import bytes_to_unicode

from puna.files import replacing
from puna.gguf import Metadata, Tensor
from puna.models.trace import trace
from puna.nn.weights import TensorBinder
from puna.quant import FORMATS
from puna.quant.random import random_weights


@dataclass(frozen=True)
class Shape:
    architecture: str
    vocabulary: int
    settings: dict
    optional: str = "^output.weight"  # the optional tensors that it has
    format: str | None = None  # of every matrix; by default they are mixed much as in Q4_K_M
    axes: dict = field(default_factory=dict)  # where llama.cpp insists on an axis of length 1


def _sizes(layers, width, ffn, heads, kv_heads, head_width, **more):
    attention = {"head_count": heads, "head_count_kv": kv_heads, "key_length": head_width, "value_length": head_width}
    return {
        "block_count": layers,
        "context_length": 32768,
        "embedding_length": width,
        "feed_forward_length": ffn,
        "rope.freq_base": 1e6,
        "attention.layer_norm_rms_epsilon": 1e-5,
        **{f"attention.{key}": value for key, value in attention.items()},
        **{key.replace("ssm_", "ssm."): value for key, value in more.items()},
    }


def _state(heads, groups, inner):
    sizes = {"time_step_rank": heads, "group_count": groups, "inner_size": inner, "state_size": 128, "conv_kernel": 4}
    return {f"ssm_{key}": value for key, value in sizes.items()}


_HEAD_NORMS = "attn_[qk]_norm.weight"
_LATENT = {"q_lora_rank": 0, "kv_lora_rank": 512, "value_length": 512, "key_length_mla": 192, "value_length_mla": 128}
_SMALL = Shape("llama", 32000, _sizes(6, 2048, 8192, 16, 4, 128))
SHAPES = {
    "dense": Shape("llama", 128256, _sizes(32, 4096, 14336, 32, 8, 128)),  # Llama 3 8B
    "experts": Shape(  # a quarter of the layers of Qwen3 30B-A3B
        "qwen3moe",
        151936,
        _sizes(12, 2048, 6144, 32, 4, 128, expert_count=128, expert_used_count=8, expert_feed_forward_length=768),
        f"^output.weight|{_HEAD_NORMS}|ffn_(gate_inp|gate_exps|up_exps).weight",
    ),
    "latent": Shape(  # 4 of the 27 layers of DeepSeek-V2-Lite, and as large a share of its vocabulary
        "deepseek2",
        15360,
        _sizes(4, 2048, 10944, 16, 1, 576, expert_count=64, expert_used_count=6, expert_feed_forward_length=1408)
        | {"expert_shared_count": 2, "expert_shared_feed_forward_length": 2816}
        | {"leading_dense_block_count": 1, "rope.dimension_count": 64}
        | {f"attention.{key}": value for key, value in _LATENT.items()},
        r"^output.weight|attn_k_b.weight|blk\.[1-3]\.ffn_(gate_inp|(gate|up)_(exps|shexp)).weight",
    ),
    "mamba2": Shape(  # Granite 4.0 H 1B
        "granitehybrid",
        100352,
        _sizes(40, 1536, 4096, 12, np.array([4 * (i % 10 == 5) for i in range(40)]), 128, **_state(48, 1, 3072)),
        "ssm_conv1d.bias|ssm_norm.weight",
        axes={"ssm_a": (48, 1), "ssm_d": (48, 1), "ssm_norm.weight": (1, 3072)},
    ),
    "deltanet": Shape(  # Qwen3.5 2B
        "qwen35",
        248320,
        _sizes(24, 2048, 6144, 8, 2, 256, **_state(16, 16, 2048))
        | {"rope.dimension_count": 64, "rope.dimension_sections": np.array([11, 11, 10, 0])},
        rf"{_HEAD_NORMS}|blk\.(3|7|11|15|19|23)\.attn_output.weight",
    ),
    "vocabulary": Shape("qwen3", 151936, _sizes(28, 1024, 3072, 16, 8, 128), _HEAD_NORMS),  # Qwen3 0.6B
    "embedding": Shape("qwen3", 151936, _sizes(28, 1024, 3072, 16, 8, 128, pooling_type=3), _HEAD_NORMS),  # its twin
    "diffusion": Shape(  # an eighth of the layers of LLaDA 8B
        "llada", 126464, _sizes(4, 4096, 12288, 32, 32, 128) | {"attention.causal": False}
    ),
    **{name.lower(): replace(_SMALL, format=name) for name, format in FORMATS.items() if format.quantized},
}


class _RandomSource(TensorBinder):
    def __init__(self, shape):
        super().__init__({})
        self._shape = shape
        self._rng = np.random.default_rng(0)

    def has(self, name):
        return bool(re.search(self._shape.optional, name))

    def take(self, name, shape):
        if name not in self.tensors:
            if len(shape) > 1 and min(shape[-2:]) > 8 and "gate_inp" not in name:
                format = FORMATS[self._shape.format or self._mixed(name, shape)]
                data = random_weights(format, shape, self._rng)
            else:
                value = -1 if name.endswith("ssm_a") else 1 if "norm" in name else None
                numbers = np.full(shape, value) if value else self._rng.standard_normal(shape) / math.sqrt(shape[-1])
                format = FORMATS["F32"]
                data = numbers.astype(np.float32).view(np.uint8).ravel()
            self.tensors[name] = Tensor(name, shape, format, data)
        return super().take(name, shape)

    def _mixed(self, name, shape):
        head = "output.weight" if self.has("output.weight") else "token_embd.weight"
        finer = name == head or re.match(r"blk\.\d*[02468]\.(attn_v|ffn_down)", name)
        return ("Q6_K" if finer else "Q4_K") if shape[-1] % 256 == 0 else "Q8_0"


def write_random_model(shape, path):
    tokens = [*sorted(bytes_to_unicode().values()), "ab", *(f"t{i}" for i in range(257, shape.vocabulary))]
    values = {f"{shape.architecture}.{key}": value for key, value in shape.settings.items()}
    tokenizer = {
        "mask_token_id": 1,
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens,
        "merges": ["a b"],
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    values |= {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
    source = _RandomSource(shape)
    trace(Metadata(values | {"general.architecture": shape.architecture}), source)
    with replacing(path) as partial:
        writer = gguf.GGUFWriter(partial, shape.architecture)
        for key, value in values.items():
            plain = value.tolist() if isinstance(value, np.ndarray) else value
            kind = gguf.GGUFValueType.UINT32 if type(plain) is int else gguf.GGUFValueType.get_type(plain)
            writer.add_key_value(key, plain, kind)
        for name, tensor in source.tensors.items():
            axes = shape.axes.get(name.split(".", 2)[-1], tensor.shape)
            # As signed bytes, the writer takes the shape as it is given, even for a format that it does not know.
            writer.add_tensor(name, tensor.data.view(np.int8), axes, tensor.format.id)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
