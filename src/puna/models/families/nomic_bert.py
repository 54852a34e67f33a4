"""Nomic BERT: an encoder with RoPE and gated MLPs."""

from functools import partial

from puna import nn
from puna.models import pooling
from puna.models.checkpoint import Checkpoint
from puna.models.families import bert
from puna.models.registry import converts, family
from puna.nn import Batch, Config, Value, Weights

_EARLY_KEYS = {
    "num_hidden_layers": "n_layer",
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "max_trained_positions",
    "layer_norm_eps": "layer_norm_epsilon",
    "rope_theta": "rotary_emb_base",
}


@family("nomic-bert")
def nomic_bert(w: Weights, c: Config, batch: Batch) -> Value:
    batch = batch.bidirectional()
    x = nn.embed(w.token_embd, batch)
    rope = nn.rope(w, batch)
    return bert.encoder(w, x, batch, partial(nn.gated_mlp, activation=nn.silu), rope)


@converts("nomic-bert", "NomicBertModel")
def convert(model: Checkpoint) -> None:
    config = model.config
    config.assume(**{key: config.values[early] for key, early in _EARLY_KEYS.items() if early in config})
    config.assume(max_position_embeddings=2048, rope_theta=1000)
    config.require(hidden_act="silu", activation_function="swiglu", causal=False, prenorm=False, moe_every_n_layers=0)
    config.require(rotary_emb_fraction=1, rotary_emb_interleaved=False, rotary_emb_scale_base=None)
    bert.describe_encoder(model)
    rope = config.section("rope_parameters")
    rope.require(rope_type="default")
    model.metadata["rope.freq_base"] = rope.real("rope_theta", config.real("rope_theta"))
    pooling.describe(model)
