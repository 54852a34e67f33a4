"""Files that Ollama converted itself have some names of its own. This gives them llama.cpp's."""

import base64
import re
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from puna.errors import ModelFileError, UnsupportedError
from puna.gguf.mapping import fetch
from puna.gguf.metadata import Metadata
from puna.quant import FORMATS

if TYPE_CHECKING:
    from puna.gguf.reader import Tensor

Tensors = dict[str, "Tensor"]

_ARCHITECTURE = "general.architecture"
_TOKENIZER = "tokenizer.ggml."
_VISION = ("v.", "mm.")
_NORMAL_TOKEN = 1
_BYTE_TOKEN = 6
_KV_HEADS = "attention.head_count_kv"
# Qwen's names for the parts of a drafting head besides its layer. GGUF's follow DeepSeek's.
QWEN_HEAD_PARTS = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
    "embed_tokens": "embed_tokens",
    "shared_head.norm": "shared_head_norm",
    "shared_head.head": "shared_head_head",
}


class Translation:
    """A file whose names are being changed. Keys are given without the architecture's name in front."""

    def __init__(self, metadata: Metadata, tensors: Tensors) -> None:
        self.values = dict(metadata)
        self.tensors = dict(tensors)
        self.embedded: Tensors = {}

    @property
    def metadata(self) -> Metadata:
        return Metadata(self.values)

    def key(self, name: str) -> str:
        return f"{self.values[_ARCHITECTURE]}.{name}"

    def has(self, *names: str) -> bool:
        return any(self.key(name) in self.values for name in names)

    def count(self, name: str) -> int:
        return self.metadata.integer(self.key(name), low=0)

    def set(self, name: str, value: Any) -> None:
        self.values[self.key(name)] = value

    def default(self, name: str, value: Any) -> None:
        if value is not None:
            self.values.setdefault(self.key(name), value)

    def alias(self, theirs: str, ours: str) -> None:
        self.default(ours, self.values.get(self.key(theirs)))

    def rows(self, tensor: str) -> int | None:
        shape = self.tensors[tensor].shape if tensor in self.tensors else ()
        return shape[-2] if len(shape) > 1 else None

    def take_rows(self, tensor: str, start: int, end: int, name: str) -> None:
        table = self.tensors[tensor]
        if len(table.shape) != 2:
            raise ModelFileError(f"the tensor {tensor} has the shape {table.shape}; download the model again")
        data = table.data.reshape(table.shape[-2], -1)[start:end].ravel()
        self.tensors[name] = replace(table, name=name, shape=(end - start, table.shape[-1]), data=data)

    def become(self, architecture: str) -> None:
        old = self.key("")
        moved = {f"{architecture}.{key.removeprefix(old)}": v for key, v in self.values.items() if key.startswith(old)}
        self.values = moved | {key: value for key, value in self.values.items() if not key.startswith(old)}
        self.values[_ARCHITECTURE] = architecture

    def rename(self, pattern: str, replacement: str) -> None:
        """A tensor whose new name is taken keeps its own, for the model to refuse."""
        for old in list(self.tensors):
            if (new := re.sub(pattern, replacement, old)) not in self.tensors:
                self.tensors[new] = replace(self.tensors.pop(old), name=new)

    def set_aside(self, *prefixes: str) -> bool:
        names = [name for name in self.tensors if name.startswith(prefixes)]
        self.embedded |= {name: self.tensors.pop(name) for name in names}
        return bool(names)

    def add_head(self) -> str | None:
        """Make room after the stack for the drafting head under `mtp.`, if there is one. Gives its layer's prefix."""
        if self.has("nextn_predict_layers") and any(".nextn." in name for name in self.tensors):
            return None
        if not any(name.startswith("mtp.layers.0.") for name in self.tensors):
            return None
        layers = len({name.split(".")[1] for name in self.tensors if name.startswith("blk.")})
        self.set("block_count", layers + 1)
        self.set("nextn_predict_layers", 1)
        for name in (_KV_HEADS, "feed_forward_length"):
            if isinstance(self.values.get(self.key(name)), np.ndarray):
                sizes = self.metadata.integers(self.key(name))[:layers]
                self.set(name, np.append(sizes, sizes.max(initial=0)))
        self.rename(r"^(mtp\.layers\.\d+)\.\w+\.experts\.(\d+)\.(gate|up|down)_proj\.", r"\1.ffn_\3_exps.\2.")
        return f"blk.{layers}."

    def name_pretokenizer(self, name: str) -> None:
        if self.metadata.text(_TOKENIZER + "pre", "") in ("", "default"):
            self.values[_TOKENIZER + "pre"] = name

    def trim_vocabulary(self, size: int | None) -> None:
        """Ollama also lists the tokens for images and sound, which have no rows."""
        for key in (_TOKENIZER + name for name in ("tokens", "scores", "token_type")):
            if isinstance(self.values.get(key), list | np.ndarray):
                self.values[key] = self.values[key][:size]

    def four_rope_sections(self, name: str) -> None:
        sections = self.metadata.integers(self.key(name), None)
        if sections is not None and len(sections) == 3:
            self.set("rope.dimension_sections", np.append(sections, 0))


def _yarn_ramp(file: Translation) -> None:
    for end in ("beta_fast", "beta_slow"):
        file.alias(f"rope.scaling.{end}", f"rope.scaling.yarn_{end}")


def _gpt_oss(file: Translation) -> None:
    file.become("gpt-oss")
    file.default("rope.scaling.type", "yarn")
    file.values[_TOKENIZER + "pre"] = "gpt-4o"
    file.rename(r"\.attn_out\.", ".attn_output.")
    file.rename(r"\.attn_sinks$", ".attn_sinks.weight")
    file.rename(r"\.ffn_norm\.", ".post_attention_norm.")


def _gemma3(file: Translation) -> None:
    if "dense.0.weight" in file.tensors:
        _embedding_gemma(file)
        return
    marked = file.has("mm.tokens_per_image", "rope.global.freq_base", "rope.local.freq_base")
    marked |= any(f"{_TOKENIZER}add_{kind}_token" in file.values for kind in ("padding", "unknown"))
    marked |= file.has("block_count") and not file.has("attention.layer_norm_rms_epsilon")
    if not file.set_aside(*_VISION) and not marked:
        return
    file.alias("rope.global.freq_base", "rope.freq_base")
    file.alias("rope.local.freq_base", "rope.freq_base_swa")
    file.default("rope.freq_base", 1e6)
    file.default("rope.freq_base_swa", 1e4)
    file.default("attention.layer_norm_rms_epsilon", 1e-6)
    _yarn_ramp(file)
    context = file.count("context_length")
    layers = file.metadata.integer(file.key("block_count"), 0)
    if file.metadata.integer(file.key("attention.sliding_window"), context) < context:
        # The 1B model states Gemma 2's soft cap. Only relatives without a window really have one.
        file.values.pop(file.key("final_logit_softcapping"), None)
    if context >= 131072 or layers in (34, 48, 62):  # from 4B up, whose first files state a shorter context
        file.default("rope.scaling.type", "linear")
        file.default("rope.scaling.factor", 8.0)
    file.trim_vocabulary(file.rows("token_embd.weight"))


def _embedding_gemma(file: Translation) -> None:
    file.become("gemma-embedding")
    for name in ("attention.causal", "attention.sliding_window_pattern"):
        file.values.pop(file.key(name), None)
    file.default("rope.freq_base_swa", 1e4)
    file.rename(r"^norm\.", "output_norm.")
    for theirs, ours in (("dense.0", "dense_2"), ("dense.1", "dense_3")):
        if rows := file.rows(f"{theirs}.weight"):
            file.set(f"{ours}_feat_in", file.tensors[f"{theirs}.weight"].shape[-1])
            file.set(f"{ours}_feat_out", rows)
            file.rename(f"^{re.escape(theirs)}", ours)


def _gemma3n(file: Translation) -> None:
    file.set_aside("a.", *_VISION)
    size = file.rows("per_layer_token_embd.weight")
    rows = file.rows("token_embd.weight")
    if not size or not rows or size >= rows:
        return
    file.take_rows("token_embd.weight", 0, size, "token_embd.weight")
    file.trim_vocabulary(size)
    tokens = file.metadata.texts(_TOKENIZER + "tokens")
    kinds = file.metadata.integers(_TOKENIZER + "token_type")
    for id, token in enumerate(tokens[: len(kinds)]):
        if re.fullmatch("<0x..>", token):
            kinds[id] = _BYTE_TOKEN
        elif token.startswith("<unused"):
            kinds[id] = _NORMAL_TOKEN
    file.values |= {_TOKENIZER + "model": "llama", _TOKENIZER + "token_type": kinds}


def _gemma4(file: Translation) -> None:
    file.set_aside("a.", "model.vision_tower.", *_VISION)
    if file.metadata.text(_TOKENIZER + "model", "") == "llama":
        file.values[_TOKENIZER + "model"] = "gemma4"
    file.rename(r"\.ffn_gate_inp\.per_expert_scale$", ".ffn_down_exps.scale")


def _qwen_hybrid(file: Translation) -> None:
    if head := file.add_head():
        _qwen_head(file, head)
    file.set_aside("mtp.", *_VISION)
    file.four_rope_sections("rope.dimension_sections")
    if any(name.endswith(".ssm_dt") for name in file.tensors):
        file.rename(r"\.ssm_dt$", ".ssm_dt.bias")
        if isinstance(file.values.get(key := file.key(_KV_HEADS)), np.ndarray):
            file.values[key] = int(file.metadata.integers(key).max(initial=0))  # the recurrent layers state none


def _qwen_head(file: Translation, head: str) -> None:
    file.rename(r"^mtp\.layers\.0\.", head)
    for theirs, ours in QWEN_HEAD_PARTS.items():
        file.rename(rf"^mtp\.{re.escape(theirs)}\.", f"{head}nextn.{ours}.")
    for name, tensor in file.tensors.items():
        if name.startswith(head) and name.endswith("norm.weight") and len(tensor.shape) == 1:
            gain = tensor.format.decode(fetch(tensor.data)).ravel() + 1  # Ollama adds the 1 only in the main stack
            file.tensors[name] = replace(tensor, format=FORMATS["F32"], data=gain.view(np.uint8), mapping=None)


def _qwen25_vl(file: Translation) -> None:
    file.become("qwen2vl")
    file.set_aside(*_VISION)
    file.four_rope_sections("rope.mrope_section")
    file.default("rope.dimension_sections", np.array([16, 24, 24, 0]))


def _qwen3_vl(file: Translation) -> None:
    file.set_aside(*_VISION)
    file.four_rope_sections("rope.mrope_section")
    file.default("rope.dimension_sections", np.array([24, 20, 20, 0]))
    file.default("n_deepstack_layers", len(file.metadata.integers(file.key("vision.deepstack_visual_indexes"), ())))


def _mistral3(file: Translation) -> None:
    if file.set_aside(*_VISION) or file.has(
        "rope.scaling.beta_fast", "rope.scaling.mscale_all_dim", "rope.scaling_beta"
    ):
        _yarn_ramp(file)
        file.alias("rope.scaling.mscale_all_dim", "rope.scaling.yarn_log_multiplier")
        file.alias("rope.scaling_beta", "attention.temperature_scale")
        file.name_pretokenizer("tekken")


def _glm4_moe_lite(file: Translation) -> None:
    file.become("deepseek2")
    head = file.count("attention.key_length")
    latent = file.count("attention.kv_lora_rank")
    lengths = {"key_length_mla": head, "value_length_mla": head, "value_length": latent, "head_count_kv": 1}
    for name, value in (lengths | {"key_length": latent + file.count("rope.dimension_count")}).items():
        file.set(f"attention.{name}", value)
    file.default("expert_group_count", 1)
    file.default("expert_group_used_count", 1)
    file.values[_TOKENIZER + "pre"] = "glm4"


def _glm_ocr(file: Translation) -> None:
    file.become("glm4")
    file.set_aside(*_VISION)
    file.four_rope_sections("rope.mrope_section")
    file.values[_TOKENIZER + "pre"] = "chatglm-bpe"
    file.rename(r"\.attn_out\.", ".attn_output.")
    file.rename(r"\.post_attn_norm\.", ".post_attention_norm.")
    file.rename(r"\.post_ffn_norm\.", ".post_ffw_norm.")


def _lfm2(file: Translation) -> None:
    if "output_norm.weight" in file.tensors and "token_embd_norm.weight" not in file.tensors:
        file.rename(r"^output_norm\.", "token_embd_norm.")
        file.values[_TOKENIZER + "pre"] = "lfm2"
        if width := file.rows("blk.0.ffn_gate.weight"):
            file.set("feed_forward_length", width)


def _nemotron_h_moe(file: Translation) -> None:
    if head := file.add_head():  # a layer of attention and a layer of experts, which GGUF makes one
        file.rename(r"^mtp\.layers\.0\.(eh_proj|enorm|hnorm)\.", rf"{head}nextn.\1.")
        file.rename(r"^mtp\.layers\.1\.final_layernorm\.", f"{head}nextn.shared_head_norm.")
        file.rename(r"^mtp\.layers\.1\.attn_norm\.", f"{head}post_attention_norm.")
        file.rename(r"^mtp\.layers\.[01]\.", head)
    file.set_aside("mtp.")
    for name in file.tensors:
        if name.endswith(".ffn_latent_in.weight"):
            file.default("moe_latent_size", file.rows(name))
    file.rename(r"\.ffn_latent_in\.", ".ffn_latent_down.")
    file.rename(r"\.ffn_latent_out\.", ".ffn_latent_up.")


def _nemotron_h_omni(file: Translation) -> None:
    file.set_aside("a.", *_VISION)
    file.become("nemotron_h_moe" if file.has("expert_count") and file.count("expert_count") else "nemotron_h")
    _nemotron_h_moe(file)


def _deepseek_ocr(file: Translation) -> None:
    file.set_aside("s.", *_VISION)
    file.become("deepseek2-ocr")
    file.default("attention.layer_norm_rms_epsilon", 1e-6)
    file.name_pretokenizer("deepseek-v3")


def _mllama(file: Translation) -> None:
    """The embeddings go on past the head's rows, and the first of the rest is for the token of an image."""
    file.set_aside(*_VISION)
    file.name_pretokenizer("llama-bpe")
    size = file.rows("output.weight")
    rows = file.rows("token_embd.weight")
    if size and rows and size < rows:
        file.take_rows("token_embd.weight", size, size + 1, "image_embd.weight")
        file.take_rows("token_embd.weight", 0, size, "token_embd.weight")
        file.trim_vocabulary(size)


def _bert(file: Translation) -> None:
    """Snowflake's Arctic Embed 2 has its character map in base 64, a letter to an entry."""
    if isinstance(file.values.get(key := _TOKENIZER + "precompiled_charsmap"), list):
        try:
            file.values[key] = np.frombuffer(base64.b64decode("".join(file.metadata.texts(key))), np.uint8)
        except ValueError as error:
            raise ModelFileError(f"the model's {key} is not base 64; download the model again") from error


def _llama(file: Translation) -> None:
    if "blk.0.ffn_up.0.weight" in file.tensors:
        raise UnsupportedError(
            "this file has a tensor for each expert, as Mixtral's had until April 2024; pull or download a newer one"
        )


_FIXES: dict[str, Callable[[Translation], object]] = {
    "bert": _bert,
    "deepseekocr": _deepseek_ocr,
    "gemma3": _gemma3,
    "gemma3n": _gemma3n,
    "gemma4": _gemma4,
    "glm4moelite": _glm4_moe_lite,
    "glmocr": _glm_ocr,
    "gptoss": _gpt_oss,
    "lfm2": _lfm2,
    "llama": _llama,
    "llama4": lambda file: file.set_aside(*_VISION),
    "mistral3": _mistral3,
    "mllama": _mllama,
    "nemotron_h_moe": _nemotron_h_moe,
    "nemotron_h_omni": _nemotron_h_omni,
    "olmo3": lambda file: file.become("olmo2"),
    "qwen25vl": _qwen25_vl,
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe"), _qwen3_vl),
    **dict.fromkeys(("qwen3next", "qwen35", "qwen35moe"), _qwen_hybrid),
}


def is_translated(architecture: str) -> bool:
    """Whether files of this architecture are given llama.cpp's names, which may include another architecture."""
    return architecture in _FIXES


def normalized(metadata: Metadata, tensors: Tensors) -> tuple[Metadata, Tensors, Tensors]:
    """The metadata, the language model's tensors, and those that llama.cpp would keep in another file."""
    architecture = metadata.get(_ARCHITECTURE)
    if not isinstance(architecture, str) or architecture not in _FIXES:
        return metadata, tensors, {}
    file = Translation(metadata, tensors)
    _FIXES[architecture](file)
    return file.metadata, file.tensors, file.embedded
