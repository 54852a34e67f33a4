"""Seeded tiny random transformers models of every family.

    model = tiny("gemma2")
    model.folder, model.gguf          # as transformers saved it, and as puna converted it to F32
    model.tokens, model.expected      # an input longer than any window, and transformers' output for it
    model.reference(other_tokens)

Each is built once per process. Treat its files as read-only.
"""

import atexit
import copy
import json
import shutil
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
import transformers

from puna.tools.convert import convert
from support import vocabularies


@dataclass(frozen=True)
class Variant:
    model_class: str
    vocabulary: Callable
    config: dict
    output: str = "logits"  # Or "states" (a row a token), a pooling mode of sentence-transformers, or "scores".
    wide: dict = field(default_factory=dict)  # Settings that make every matrix a multiple of 256 wide.

    def but(self, **changes):
        fields = {key: changes.pop(key, getattr(self, key)) for key in ("model_class", "vocabulary", "output", "wide")}
        return Variant(config=self.config | changes, **fields)


_LLAMA = Variant(
    "LlamaForCausalLM",
    vocabularies.byte_level,
    {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "rms_norm_eps": 1e-5,
    },
    wide={"hidden_size": 256, "intermediate_size": 512},
)
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
_LLAMA3 = dict(_YARN, rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0)
_GEMMA2 = _LLAMA.but(
    model_class="Gemma2ForCausalLM",
    vocabulary=vocabularies.gemma,
    num_hidden_layers=4,
    head_dim=32,
    query_pre_attn_scalar=32,
    sliding_window=8,
    attn_logit_softcapping=2.0,
    final_logit_softcapping=3.0,
    wide=_LLAMA.wide | {"head_dim": 64, "query_pre_attn_scalar": 64},
)
_QWEN3NEXT = _LLAMA.but(
    model_class="Qwen3NextForCausalLM",
    num_hidden_layers=4,
    head_dim=32,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=16,
    linear_value_head_dim=16,
    num_experts=4,
    num_experts_per_tok=2,
    moe_intermediate_size=32,
    shared_expert_intermediate_size=64,
    wide=_LLAMA.wide
    | {"head_dim": 64, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
    | {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256},
)
_GRANITE = _LLAMA.but(
    model_class="GraniteMoeHybridForCausalLM",
    num_hidden_layers=3,
    layer_types=["linear_attention", "full_attention", "linear_attention"],
    mamba_n_heads=8,
    mamba_n_groups=2,
    mamba_d_state=16,
    mamba_chunk_size=16,
    num_local_experts=4,
    num_experts_per_tok=2,
    shared_intermediate_size=64,
    embedding_multiplier=6.0,
    attention_multiplier=0.2,
    residual_multiplier=0.7,
    logits_scaling=1.5,
    tie_word_embeddings=True,
    wide=_LLAMA.wide | {"shared_intermediate_size": 256},
)
_T5 = Variant(
    "T5ForConditionalGeneration",
    vocabularies.unigram,
    {"d_model": 64, "d_kv": 32, "d_ff": 96, "num_heads": 4, "num_layers": 2, "decoder_start_token_id": 0},
    wide={"d_model": 256, "d_kv": 64, "d_ff": 512},
)
_BERT = Variant(
    "BertModel",
    vocabularies.wordpiece,
    {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 128,
    },
    output="mean",
    wide=_LLAMA.wide,
)

VARIANTS = {
    "llama": _LLAMA,
    "llama-tied": _LLAMA.but(tie_word_embeddings=True, vocabulary=vocabularies.llama),
    "llama-biases": _LLAMA.but(attention_bias=True, mlp_bias=True, head_dim=32, wide=_LLAMA.wide | {"head_dim": 64}),
    "llama-linear": _LLAMA.but(rope_parameters={"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}),
    "llama-llama3": _LLAMA.but(rope_parameters=_LLAMA3),
    "llama-yarn": _LLAMA.but(rope_parameters=_YARN),
    "llama-yarn-tuned": _LLAMA.but(rope_parameters=dict(_YARN, beta_fast=4.0, beta_slow=2.0, attention_factor=1.3)),
    "mistral": _LLAMA.but(model_class="MistralForCausalLM", vocabulary=vocabularies.llama),
    "gemma2": _GEMMA2,
    "gemma2-scaled": _GEMMA2.but(query_pre_attn_scalar=12, wide=_LLAMA.wide | {"head_dim": 64}),
    "qwen3next": _QWEN3NEXT,
    "granitehybrid": _GRANITE,
    "granitehybrid-dense": _GRANITE.but(
        num_local_experts=0, num_experts_per_tok=0, mamba_n_groups=1, position_embedding_type="rope"
    ),
    "t5": _T5.but(feed_forward_proj="gated-gelu", tie_word_embeddings=False, num_layers=3, num_decoder_layers=2),
    "t5-tied": _T5,
    "t5-deep-decoder": _T5.but(tie_word_embeddings=False, num_decoder_layers=3),
    "t5encoder": _T5.but(model_class="T5EncoderModel", output="states"),
    "bert": _BERT,
    "bert-cls": _BERT.but(output="cls"),
    "bert-last": _BERT.but(output="lasttoken"),
    "bert-unpooled": _BERT.but(output="states"),
    "bert-reranker": _BERT.but(model_class="BertForSequenceClassification", output="scores", num_labels=1),
    "bert-classifier": _BERT.but(model_class="BertForSequenceClassification", output="scores", num_labels=3),
}
DECODERS = ["llama", "gemma2", "qwen3next", "granitehybrid"]
GENERATORS = [*DECODERS, "t5"]
FAMILIES = [*GENERATORS, "t5encoder", "bert-reranker"]
LONG = 2048
_POOLINGS = {"mean": "mean_tokens", "cls": "cls_token", "lasttoken": "lasttoken"}


@dataclass
class Tiny:
    variant: Variant
    model: transformers.PreTrainedModel
    tokenizer: transformers.PreTrainedTokenizerBase
    folder: Path
    tokens: list[int]  # For an encoder-decoder, the encoder's input.
    decoder_tokens: list[int] | None  # They begin with the decoder's start token.

    @cached_property
    def gguf(self):
        path = self.folder.with_suffix(".gguf")
        convert(self.folder, path, "f32")
        return path

    @cached_property
    def expected(self):
        return self.reference(self.tokens, self.decoder_tokens)

    def reference(self, tokens, decoder_tokens=None, token_types=None):
        """Transformers' output as the variant's `output` names it. Embeddings are not normalized."""
        inputs = {"input_ids": tokens, "decoder_input_ids": decoder_tokens, "token_type_ids": token_types}
        with torch.no_grad():
            result = self.model(**{name: torch.tensor([ids]) for name, ids in inputs.items() if ids is not None})
        if self.variant.output in ("logits", "scores"):
            return result.logits[0].numpy()
        states = result.last_hidden_state[0].numpy()
        return {"states": states, "mean": states.mean(0), "cls": states[0], "lasttoken": states[-1]}[
            self.variant.output
        ]


@cache
def tiny(name, wide=False):
    """The variant of this name. With `wide`, K-quants apply to its matrices."""
    variant = VARIANTS[name]
    return build(variant.but(**variant.wide) if wide else variant)


@cache
def long(name):
    """The variant with a context of `LONG` tokens, a window that spans pages, and heads that every kv_type takes."""
    variant = VARIANTS[name]
    longer = {"n_positions" if name.startswith("t5") else "max_position_embeddings": LONG}
    if name.startswith(("llama", "granite")):
        longer["num_attention_heads"], longer["num_key_value_heads"] = 2, 1
    return build(variant.but(**longer, **({"sliding_window": 70} if "sliding_window" in variant.config else {})))


def build(variant):
    """A new model. Tensors of the same name and shape get the same values in every model."""
    folder = Path(tempfile.mkdtemp(dir=_scratch()))
    tokenizer, files = _tokenizer(variant.vocabulary)
    shutil.copytree(files, folder, dirs_exist_ok=True)
    model_class = getattr(transformers, variant.model_class)
    special = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    settings = dict(copy.deepcopy(variant.config), vocab_size=vocabularies.SIZE, **special)
    # Only eager attention applies soft caps.
    model = model_class(model_class.config_class(**settings, attn_implementation="eager")).eval()
    if model.config.is_encoder_decoder and variant.config.get("tie_word_embeddings") is False:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())  # T5 always starts out tied.
    _randomize(model)
    model.save_pretrained(folder)
    if variant.output in _POOLINGS:
        _save_pooling(folder, variant.output)

    ids = np.random.default_rng(0).integers(5, len(tokenizer), 60).tolist()
    decoder_tokens = [0, *ids[40:]] if model.config.is_encoder_decoder else None
    return Tiny(variant, model, tokenizer, folder, ids[:40], decoder_tokens)


def _randomize(model):
    """Give every tensor a say in the output, which transformers' own small and constant values do not."""
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
        if name.endswith(("A_log", "dt_bias")):
            parameter.data = noise / 2 - 1  # Slow decay, so that recurrent state lasts for many tokens.
        elif parameter.ndim == 1:
            parameter.data += 0.3 * noise
        elif "relative_attention_bias" in name:
            parameter.data = noise
        else:
            parameter.data = noise / parameter.shape[-1] ** 0.5
            if name.endswith("Attention.q.weight"):  # T5 leaves the scale of attention to its weights.
                parameter.data /= model.config.d_kv**0.5


def _save_pooling(folder, mode):
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    listing = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules]
    (folder / "modules.json").write_text(json.dumps(listing))
    (folder / "1_Pooling").mkdir()
    flags = {f"pooling_mode_{flag}": name == mode for name, flag in _POOLINGS.items()}
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(flags))


@cache
def _tokenizer(vocabulary):
    folder = Path(tempfile.mkdtemp(dir=_scratch()))
    tokenizer = vocabulary(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer, folder


@cache
def _scratch():
    transformers.logging.disable_progress_bar()
    folder = tempfile.mkdtemp(prefix="puna-tiny-")
    atexit.register(shutil.rmtree, folder)
    return folder
