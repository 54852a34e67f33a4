"""OLMo 2 and 3: norms after each block instead of before it, and a QK norm over all heads at once."""

from puna import nn
from puna.models import hugging_face
from puna.models.checkpoint import Checkpoint
from puna.models.ollama import Translation
from puna.models.registry import converts, family, from_ollama
from puna.nn import Batch, Config, Value, Weights

_PERIOD = 4


@family("olmo2")
def olmo2(w: Weights, c: Config, batch: Batch) -> Value:
    # Many OLMo 3 files store YaRN's whole magnitude in `attn_factor`, which is normally an extra factor.
    stated = c.positive("rope.scaling.attn_factor", 1) > 1
    x = nn.embed(w.token_embd, batch)
    full = nn.rope(w, batch, magnitude=1 if stated else None)
    local = nn.local_rope(c, batch, base=c.positive("rope.freq_base", 10000))
    for layer in w.layers:
        rope = local if layer.config.is_sliding(_PERIOD) else full
        x += nn.rms_norm(layer.post_attention_norm, _attention(layer, x, batch, rope))
        x += nn.rms_norm(layer.post_ffw_norm, nn.gated_mlp(layer, x, nn.silu))
    return nn.lm_head(w, x, batch)


def _attention(layer: Weights, x: Value, batch: Batch, rope: nn.Rope) -> Value:
    c = layer.config
    (q, k, v) = nn.project_qkv(layer, x)
    q = rope(nn.rms_norm(layer.attn_q_norm, q), c.key_width)
    k = rope(nn.rms_norm(layer.attn_k_norm, k), c.key_width)
    keys = nn.write_kv_cache(k, v, c.kv_heads, batch, c.sliding_window(_PERIOD))
    return nn.linear(layer.attn_output, nn.attend(q, keys), x.width)


@converts("olmo2", "Olmo2ForCausalLM", "Olmo3ForCausalLM")
def convert(model: Checkpoint) -> None:
    model.config.assume(rms_norm_eps=1e-5)
    model.config.require(hidden_act="silu")
    hugging_face.describe_decoder(model)
    hugging_face.describe_windows(model, _PERIOD)


@from_ollama("olmo3")
def translate(file: Translation) -> None:
    file.rename_architecture("olmo2")
