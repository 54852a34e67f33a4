"""StarCoder 2: layer norms, biases, and a sliding window on every layer."""

from puna import nn
from puna.models import hugging_face
from puna.models.checkpoint import Checkpoint
from puna.models.registry import converts, family
from puna.models.settings import Whole
from puna.nn import Batch, Config, Value, Weights


@family("starcoder2")
def starcoder2(w: Weights, c: Config, batch: Batch) -> Value:
    x = nn.embed(w.token_embd, batch)
    rope = nn.rope(w, batch)
    window = c.assuming({"attention.sliding_window": 4096}).sliding_window()  # llama.cpp's files do not state it
    for layer in w.layers:
        x += nn.self_attention(layer, nn.layer_norm(layer.attn_norm, x), batch, rope, window=window)
        x += nn.mlp(layer, nn.layer_norm(layer.ffn_norm, x), nn.gelu)
    return nn.logits(w, nn.layer_norm(w.output_norm, x))


@converts("starcoder2", "Starcoder2ForCausalLM")
def convert(model: Checkpoint) -> None:
    model.config.assume(tie_word_embeddings=True)
    model.config.require(hidden_act="gelu_pytorch_tanh")
    hugging_face.describe_layer_normed_decoder(model, "norm_epsilon")
    model.metadata["attention.sliding_window"] = model.config.get("sliding_window", Whole, 0)
