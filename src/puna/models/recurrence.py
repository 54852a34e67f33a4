"""Steps of conversion that recurrent and hybrid families share."""

import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from puna.errors import ModelFileError, UnsupportedError
from puna.models import hugging_face
from puna.models.checkpoint import Checkpoint, stacked

_ENDLESS = 1 << 20  # the context that files state for models that have no limit
_NO_LIMIT = ([0, math.inf], [0, {"__float__": "Infinity"}])  # as transformers 4 and 5 write it


def describe_without_attention(model: Checkpoint, ffn_width: int = 0) -> None:
    model.metadata |= {
        "block_count": hugging_face.layer_count(model),
        "context_length": _ENDLESS,
        "embedding_length": model.config.count("hidden_size"),
        "feed_forward_length": ffn_width,
        "attention.head_count": 0,
    }
    if not model.config.get("tie_word_embeddings", bool, False):
        model.tensor("head.weight" if "head.weight" in model.tensors else "lm_head.weight")


def place_attention(model: Checkpoint, attends: Iterable[bool]) -> None:
    """Record which layers have attention. GGUF marks the others by a KV head count of zero."""
    heads = [model.metadata["attention.head_count_kv"] * flag for flag in attends]
    if len(heads) != model.metadata["block_count"]:
        raise ModelFileError(
            f"{model.config.path} gives kinds to {len(heads)} of {model.metadata['block_count']} layers"
        )
    model.metadata["attention.head_count_kv"] = heads


def convert_tensors(model: Checkpoint) -> None:
    """Rewrite the decay, step bias and convolution that Mamba layers and delta nets have in common."""
    model.compute(r"\.A_log$", lambda log: -np.exp(log))
    model.rename(r"\.dt_bias$", ".dt_proj.bias")
    model.rearrange(r"\.conv1d\.weight$", lambda taps: taps.squeeze(1))


def convert_mamba(model: Checkpoint, taps: int, inner: int, key_width: int, rank: int) -> None:
    model.metadata |= {
        "ssm.conv_kernel": taps,
        "ssm.inner_size": inner,
        "ssm.state_size": key_width,
        "ssm.time_step_rank": rank,
    }
    convert_tensors(model)


def step_rank(model: Checkpoint, key: str) -> int:
    """The rank of Mamba 1's time step projection (dt_rank)."""
    if model.config.values.get(key, "auto") == "auto":
        return math.ceil(model.config.count("hidden_size") / 16)
    return model.config.count(key)


def convert_mamba2(model: Checkpoint, taps: int, inner: int, key_width: int, heads: int, groups: int) -> None:
    limit: Any = model.config.values.get("time_step_limit") or model.config.values.get("mamba_dt_limit")
    if limit and limit not in _NO_LIMIT:
        raise UnsupportedError(f"{model.config.path} limits Mamba's time step, which GGUF cannot state")
    convert_mamba(model, taps, inner, key_width, heads)
    model.metadata["ssm.group_count"] = groups
    model.rearrange(r"\.(A_log|D)$", lambda per_head: per_head.reshape(-1, 1))
    model.rearrange(r"\.(mamba|mixer)\.norm\.weight$", lambda gain: gain.reshape(groups, -1))


def convert_hybrid_mamba2(model: Checkpoint) -> None:
    """For the hybrids that name their settings as Bamba does."""
    config = model.config
    config.require(hidden_act="silu", mamba_proj_bias=False)
    inner = config.count("mamba_d_ssm", config.count("mamba_expand", 2) * config.count("hidden_size"))
    sizes = config.count("mamba_d_state"), config.count("mamba_n_heads"), config.count("mamba_n_groups", 1)
    convert_mamba2(model, config.count("mamba_d_conv"), inner, *sizes)


def stack_shares(model: Checkpoint, pattern: str, letters: str) -> None:
    """Stack each RWKV layer's token shift coefficients, whose names are the pattern and a letter."""
    for first in model.matching(f"{pattern}{letters[0]}$"):
        shares = [model.tensor(first[:-1] + letter) for letter in letters]
        if len({share.shape for share in shares}) > 1:
            raise ModelFileError(f"{model.folder} holds tensors that should have the shape of {first}, but do not")
        model.drop(f"^{re.escape(first[:-1])}[{letters}]$")
        name = re.sub(r"\D*(\d*).*", r"blk.\1.time_mix_lerp_fused.weight", first, count=1)
        model.add(name, stacked(shares))
    model.rearrange(r"\.time_mix_lerp_fused\.", lambda shares: shares.reshape(len(letters), 1, 1, -1))


def outputs(model: Checkpoint, name: str) -> int:
    """A matrix's output width, for sizes that the config does not state."""
    return model.tensor(name).shape[0]
