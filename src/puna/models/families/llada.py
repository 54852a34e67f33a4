"""LLaDA: a diffusion model with Llama's layers, which fills its reply block by block."""

from puna import nn
from puna.models import hugging_face
from puna.models.checkpoint import Checkpoint
from puna.models.families.llama import llama
from puna.models.registry import converts, family
from puna.nn import Batch, Config, Value, Weights

BLOCK_LENGTH = 32
KEYS = {"attention.causal": False, "diffusion.shift_logits": False}
_USUAL_NAMES = {
    "d_model": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "mlp_hidden_size": "intermediate_size",
    "max_sequence_length": "max_position_embeddings",
}


@family("llada")
def llada(w: Weights, c: Config, batch: Batch) -> Value:
    return llama(w, c, nn.denoising(c, batch, block_length=BLOCK_LENGTH))


@converts("llada", "LLaDAModelLM")
def convert(model: Checkpoint) -> None:
    config = model.config
    config.require(block_type="llama", activation_type="silu", layer_norm_type="rms", rope=True, alibi=False)
    config.require(input_emb_norm=False, scale_logits=False, attention_layer_norm=False, clip_qkv=None)
    config.values |= {usual: config.count(own) for own, usual in _USUAL_NAMES.items()}
    config.values["num_key_value_heads"] = config.count("n_kv_heads", config.count("n_heads"))
    config.values["tie_word_embeddings"] = config.get("weight_tying", bool, False)
    config.assume(rms_norm_eps=1e-5)
    model.rename(r"^model\.transformer\.ff_out\.", "lm_head.")
    hugging_face.describe_decoder(model)
    hugging_face.interleave_rope(model)
    model.metadata |= KEYS
