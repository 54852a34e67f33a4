"""Tiny random drafts of the kinds that are trained for one model, saved as their makers save them."""

import copy
import json
import shutil
import tempfile
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import safetensors.torch
import torch
import transformers
from transformers.models.llama import modeling_llama as llama

import puna
from support.tiny import Tiny, build, randomized, scratch
from support.variants import discover

BLOCK = 6
MASK = 7
TARGET_LAYERS = [0, 2, 3]  # whose inputs are read; the model has three


@dataclass
class TrainedDraft:
    target: Tiny
    module: torch.nn.Module
    folder: Path

    @cached_property
    def gguf(self):
        return puna.convert(self.folder, self.folder.with_suffix(".gguf"), "f32")[0]


@cache
def _target(name, **settings):
    return build(discover()[name].but(**settings))


def _saved(target, module, config, tensors):
    folder = Path(tempfile.mkdtemp(dir=scratch()))
    safetensors.torch.save_file({name: x.clone() for name, x in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return TrainedDraft(target, module, folder)


@cache
def assistant():
    target = _target("gemma4")
    text = target.model.config.to_dict() | {
        "hidden_size": 32,
        "num_hidden_layers": 3,
        "num_kv_shared_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "use_double_wide_mlp": False,
        "final_logit_softcapping": None,
    }
    text["per_layer_config"] = {"2": next(iter(text["per_layer_config"].values()))}
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=target.model.config.hidden_size)
    module = randomized(target.variant, transformers.Gemma4AssistantForCausalLM(config))
    folder = Path(tempfile.mkdtemp(dir=scratch()))
    module.save_pretrained(folder)
    for file in target.folder.glob("tokenizer*"):
        shutil.copy(file, folder)
    return TrainedDraft(target, module, folder)


@cache
def dflash(window=None):
    """transformers has this architecture as Muse Glimmer's assistant, whose window reaches one token further."""
    target = _target("qwen3", num_hidden_layers=3)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "head_dim": 32, "rms_norm_eps": 1e-6, "max_position_embeddings": 256}
    sizes |= {"block_size": BLOCK, "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0}}
    sizes["layer_types"] = ["sliding_attention" if window else "full_attention", "full_attention"]
    own = {"mask_token_id": MASK, "target_layer_ids": [layer - 1 for layer in TARGET_LAYERS[1:]]}
    config = transformers.MuseGlimmerAssistantConfig(**copy.deepcopy(sizes), **own, sliding_window=(window or 999) - 1)
    module = randomized(target.variant, transformers.MuseGlimmerAssistantModel(config))
    tensors = {
        name.replace("encoder.output_norm_enc", "hidden_norm").removeprefix("encoder."): x
        for name, x in module.state_dict().items()
    }
    theirs = {"architectures": ["DFlashDraftModel"], "dflash_config": own, "vocab_size": target.model.config.vocab_size}
    return _saved(
        target, module, sizes | theirs | {"use_sliding_window": bool(window), "sliding_window": window}, tensors
    )


class _Eagle3(torch.nn.Module):
    """transformers has no class for it, so this is made of Llama's parts, under the names of EAGLE's checkpoints."""

    def __init__(self, config, vocabulary, newer):
        super().__init__()
        width = config.hidden_size
        self.midlayer = llama.LlamaDecoderLayer(config, 0)
        for name in ("q_proj", "k_proj", "v_proj"):
            rows = getattr(self.midlayer.self_attn, name).out_features
            setattr(self.midlayer.self_attn, name, torch.nn.Linear(2 * width, rows, bias=False))
        self.midlayer.hidden_norm = llama.LlamaRMSNorm(width, config.rms_norm_eps)
        self.input_norm = llama.LlamaRMSNorm(3 * width, config.rms_norm_eps) if newer else torch.nn.Identity()
        self.fc = torch.nn.Linear(3 * width, width, bias=False)
        self.norm = llama.LlamaRMSNorm(width, config.rms_norm_eps)
        self.lm_head = torch.nn.Linear(width, vocabulary, bias=False)
        self.rotary = llama.LlamaRotaryEmbedding(config)
        self.newer = newer

    def forward(self, embeddings, states):
        layer = self.midlayer
        normed = layer.hidden_norm(states)
        both = torch.cat([layer.input_layernorm(embeddings), normed], -1)[None]
        angles = self.rotary(both, torch.arange(len(states))[None])
        mask = torch.full((1, 1, len(states), len(states)), -torch.inf).triu(1)
        x = (normed if self.newer else states) + layer.self_attn(both, angles, mask)[0][0]
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        return x, self.lm_head(self.norm(x))


@cache
def eagle3(newer=False):
    """The first kind has a vocabulary of its own. The newer has two more norms, and its settings nested."""
    target = _target("llama", num_hidden_layers=3)
    whole = target.model.config.vocab_size
    size = whole if newer else 200
    module = randomized(target.variant, _Eagle3(target.model.config, size, newer))
    module.ids = torch.randperm(whole, generator=torch.Generator().manual_seed(0))[:size].sort().values
    tensors = module.state_dict()
    layer = json.loads((target.folder / "config.json").read_text()) | {"num_hidden_layers": 1}
    own = {"draft_vocab_size": size, "eagle_aux_hidden_state_layer_ids": TARGET_LAYERS}
    if newer:
        own |= {"architectures": ["Eagle3Speculator"], "norm_before_residual": True, "norm_before_fc": True}
        tensors = {name.replace("midlayer", "layers.0"): x for name, x in tensors.items()}
        return _saved(target, module, own | {"transformer_layer_config": layer}, tensors)
    tensors |= {"d2t": module.ids - torch.arange(size), "t2d": torch.isin(torch.arange(whole), module.ids)}
    return _saved(target, module, layer | own, tensors)


ALL = {
    "assistant": assistant,
    "eagle3": eagle3,
    "eagle3-newer": lambda: eagle3(newer=True),
    "dflash": dflash,
    "dflash-window": lambda: dflash(window=20),
}
