"""RWKV, which transformers lacks: its tensors as published checkpoints name them, and a vocabulary of its kind."""

import json

from support import vocabularies
from support.variants import Variant

_WORDS = [word.encode() for text in vocabularies.CORPUS[:-1] for word in text.split()]
_ODD = [b"\n\n", b"\r\n", b"\\n", b"\\x41", b"'\"", b"\t\t", b"    ", "語".encode()[:2], "é".encode(), b"<b>"]
TOKENS = list(dict.fromkeys([*(bytes([i]) for i in range(256)), *_ODD, *_WORDS, *(b" " + word for word in _WORDS)]))


class World:
    """What the tiny models need of a tokenizer, for RWKV's "world" kind."""

    bos_token_id = eos_token_id = pad_token_id = 0

    def __init__(self, folder):
        lines = [f"{i} {_literal(token)} {len(token)}\n" for i, token in enumerate(TOKENS, 1)]
        (folder / "rwkv_vocab_v20230424.txt").write_text("".join(lines), encoding="utf-8")

    def __len__(self):
        return len(TOKENS) + 1

    def save_pretrained(self, folder):
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": vocabularies.CHAT_TEMPLATE}))


def _literal(token):
    try:
        return repr(token.decode())
    except UnicodeDecodeError:
        return repr(token)


def _norms(width, *names):
    return {f"{name}.{part}": (width,) for name in names for part in ("weight", "bias")}


def _stack(config, prefix, layer):
    return {f"{prefix}.{i}.{name}": shape for i in range(config["num_hidden_layers"]) for name, shape in layer.items()}


def _finch(config):
    width = config["hidden_size"]
    inner = config["intermediate_size"]
    size = config["head_size"]
    layer = {
        **_norms(width, "ln1", "ln2", "attention.ln_x"),
        **{f"attention.time_{name}": (1, 1, width) for name in ("decay", *(f"maa_{x}" for x in "xwkvrg"))},
        **{f"attention.{name}.weight": (width, width) for name in ("key", "value", "receptance", "gate", "output")},
        "attention.time_maa_w1": (width, 5 * 32),
        "attention.time_maa_w2": (5, 32, width),
        "attention.time_decay_w1": (width, 64),
        "attention.time_decay_w2": (64, width),
        "attention.time_faaaa": (width // size, size),
        **{f"feed_forward.time_maa_{name}": (1, 1, width) for name in "kr"},
        "feed_forward.key.weight": (inner, width),
        "feed_forward.value.weight": (width, inner),
        "feed_forward.receptance.weight": (width, width),
    }
    tables = dict.fromkeys(["rwkv.embeddings.weight", "head.weight"], (config["vocab_size"], width))
    return tables | _norms(width, "rwkv.blocks.0.pre_ln", "rwkv.ln_out") | _stack(config, "rwkv.blocks", layer)


def _goose(config):
    """As the flash-linear-attention library saves it."""
    width = config["hidden_size"]
    inner = config["intermediate_size"]
    size = config["head_dim"]
    layer = {
        **_norms(width, "attn_norm", "ffn_norm", "attn.g_norm"),
        **{f"attn.x_{name}": (1, 1, width) for name in "rwkvag"},
        **{f"attn.{name}_proj.weight": (width, width) for name in "rkvo"},
        **dict.fromkeys(["attn.k_k", "attn.k_a", "ffn.x_k", *(f"attn.{x}_lora.lora.2.bias" for x in "wav")], (width,)),
        "attn.r_k": (width // size, size),
        "ffn.key.weight": (inner, width),
        "ffn.value.weight": (width, inner),
    }
    for name in ("decay", "a", "v", "gate"):
        rank = config[f"{name}_low_rank_dim"]
        prefix = f"attn.{'w' if name == 'decay' else name[0]}_lora.lora"
        layer |= {f"{prefix}.0.weight": (rank, width), f"{prefix}.2.weight": (width, rank)}
    layers = {
        name: shape for name, shape in _stack(config, "model.layers", layer).items() if ".0.attn.v_lora" not in name
    }
    tables = dict.fromkeys(["model.embeddings.weight", "lm_head.weight"], (config["vocab_size"], width))
    return tables | _norms(width, "model.layers.0.pre_norm", "model.norm") | layers


def _adjust(name, values):
    if name.endswith("time_decay"):
        return values * 4 - 2  # Slow decay, so that the state lasts for many tokens.
    return values + 0.5 if values.shape[:2] == (1, 1) or name.endswith(("k_k", "k_a", "x_k")) else values


_RWKV = Variant(
    "Rwkv6ForCausalLM",
    World,
    {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2},
    wide={"hidden_size": 256, "intermediate_size": 512},
    adjust=_adjust,
)
_ALONE = {"oracle": "llama.cpp", "departure": "transformers has no class for it.", "tests": "family"}

VARIANTS = {
    "rwkv6": _RWKV.but(shapes=_finch, head_size=32, layer_norm_epsilon=1e-5, rescale_every=1, **_ALONE),
    "rwkv7": _RWKV.but(
        model_class="RWKV7ForCausalLM",
        shapes=_goose,
        head_dim=32,
        norm_eps=1e-5,
        decay_low_rank_dim=64,
        a_low_rank_dim=64,
        v_low_rank_dim=32,
        gate_low_rank_dim=96,
        idle=r"blk\.0\.time_mix_v\d",  # stand-ins
        **_ALONE,
    ),
}
