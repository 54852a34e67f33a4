"""Seeded tiny random models of every family, as `support.variants` describes them.

    model = tiny("gemma2")
    model.folder, model.gguf          # as transformers saved it, and as puna converted it to F32
    model.tokens, model.expected      # an input longer than any window, and the oracle's output for it
    model.reference(other_tokens)

Each is built once per process. Treat its files as read-only.
"""

import atexit
import copy
import json
import shutil
import tempfile
import zlib
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers

from puna.workshop.convert.api import convert
from support import llama_cpp, vocabularies
from support.variants import Variant, discover

VARIANTS = discover()
FAMILIES = [name for name, variant in VARIANTS.items() if variant.tests != "results"]
# One for each kind of state.
STATES = [name for name, variant in VARIANTS.items() if variant.tests == "engine"]
GENERATORS = [name for name in STATES if VARIANTS[name].output == "logits"]
DECODERS = [name for name in GENERATORS if "decoder_start_token_id" not in VARIANTS[name].config]
_POOLINGS = {"mean": "mean_tokens", "cls": "cls_token", "lasttoken": "lasttoken"}


@dataclass
class Tiny:
    variant: Variant
    model: transformers.PreTrainedModel | None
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
        """The oracle's output as the variant's `output` names it. Embeddings are not normalized."""
        if self.variant.oracle == "llama.cpp":
            return llama_cpp.logits(self.gguf, tokens)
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
    return build(_resized(variant, variant.wide) if wide else variant)


@cache
def long(name):
    """The variant with a long context, a window that spans pages, and heads that every kv_type takes."""
    return build(_resized(VARIANTS[name], VARIANTS[name].long))


def _resized(variant, settings):
    return replace(variant, config=variant.config | settings)


def build(variant):
    """A new model. Tensors of the same name and shape get the same values in every model."""
    torch.manual_seed(0)  # some classes draw the vectors that are only added to below
    folder = Path(tempfile.mkdtemp(dir=scratch()))
    tokenizer, files = _tokenizer(variant.vocabulary)
    shutil.copytree(files, folder, dirs_exist_ok=True)
    special = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    settings = dict(copy.deepcopy(variant.config), vocab_size=vocabularies.SIZE, **special)
    model = (save_shapes if variant.shapes else save_model)(variant, settings, folder)
    if variant.output in _POOLINGS:
        _save_pooling(folder, variant.output)

    ids = np.random.default_rng(0).integers(5, len(tokenizer), 60).tolist()
    decoder_tokens = [0, *ids[40:]] if model and model.config.is_encoder_decoder else None
    return Tiny(variant, model, tokenizer, folder, ids[:40], decoder_tokens)


def save_model(variant, settings, folder):
    model_class = getattr(transformers, variant.model_class)
    # Only eager attention applies soft caps.
    model = model_class(model_class.config_class(**settings, attn_implementation="eager")).eval()
    if model.config.is_encoder_decoder and variant.config.get("tie_word_embeddings") is False:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())  # T5 always starts out tied.
    randomized(variant, model).save_pretrained(folder)
    return model


def randomized(variant, model):
    for name, parameter in model.named_parameters():
        parameter.data = _random(variant, name, parameter.data)
    saved = model.state_dict()
    for name, buffer in model.named_buffers():
        if name in saved and buffer.is_floating_point():
            buffer.copy_(_random(variant, name, buffer))
    return model.eval()


def save_shapes(variant, settings, folder):
    usual = {
        name: torch.full(shape, float(name.endswith("weight"))) for name, shape in variant.shapes(settings).items()
    }
    tensors = {name: _random(variant, name, values) for name, values in usual.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(settings | {"architectures": [variant.model_class]}))


def _random(variant, name, usual):
    """Values that make a tensor affect the output, which transformers' small or constant initial values do not."""
    noise = torch.randn(usual.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    if name.endswith(("A_log", "dt_bias")):
        values = noise / 2 - 1  # Slow decay, so that recurrent state lasts for many tokens.
    elif usual.ndim <= 1:
        values = usual + 0.3 * noise
    elif "relative_attention_bias" in name:
        values = noise
    else:
        values = noise / usual.shape[-1] ** 0.5
        if name.endswith("Attention.q.weight"):  # T5 leaves the scale of attention to its weights.
            values /= variant.config["d_kv"] ** 0.5
    return variant.adjust(name, values) if variant.adjust else values


def _save_pooling(folder, mode):
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    listing = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules]
    (folder / "modules.json").write_text(json.dumps(listing))
    (folder / "1_Pooling").mkdir()
    flags = {f"pooling_mode_{flag}": name == mode for name, flag in _POOLINGS.items()}
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(flags))


@cache
def _tokenizer(vocabulary):
    folder = Path(tempfile.mkdtemp(dir=scratch()))
    tokenizer = vocabulary(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer, folder


@cache
def scratch():
    transformers.logging.disable_progress_bar()
    folder = tempfile.mkdtemp(prefix="puna-tiny-")
    atexit.register(shutil.rmtree, folder)
    return folder
