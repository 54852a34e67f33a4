"""T5 and its encoder alone: relative position buckets, and a decoder that attends to the encoder."""

import math

from puna.models import hugging_face
from puna.models.checkpoint import Checkpoint
from puna.models.registry import converts
from puna.models.settings import Whole


@converts("t5encoder", "T5EncoderModel")
def convert_encoder(model: Checkpoint) -> None:
    _convert_common(model)
    hugging_face.describe_pooling(model)


@converts("t5", "T5ForConditionalGeneration")
def convert(model: Checkpoint) -> None:
    config = model.config
    _convert_common(model)
    depth = "num_decoder_layers" if "num_decoder_layers" in config else "num_layers"
    model.metadata |= {
        "decoder_block_count": hugging_face.layer_count(model, depth),
        "decoder_start_token_id": config.get("decoder_start_token_id", Whole, 0),
    }
    model.drop(r"\.EncDecAttention\.relative_attention_bias\.")  # Early checkpoints hold it; nothing reads it.

    # In GGUF, a tied head divides the logits by the root of the width and a separate head does not.
    scaled = config.get("scale_decoder_outputs", bool, config.get("tie_word_embeddings", bool, True))
    if scaled:
        model.compute(r"^lm_head\.weight$", lambda head: head / math.sqrt(config.count("d_model")))
    elif "lm_head.weight" not in model.tensors:
        config.require(tie_word_embeddings=True)
        model.add("lm_head.weight", model.tensor("shared.weight"))


def _convert_common(model: Checkpoint) -> None:
    config = model.config
    # GGUF states neither the distance nor the activation, which follows from whether there is a gate.
    gated = bool(model.matching(r"\.wi_0\."))
    config.require(relative_attention_max_distance=128, feed_forward_proj="gated-gelu" if gated else "relu")
    epsilon = config.real("layer_norm_epsilon", 1e-6)
    model.metadata |= {
        "block_count": hugging_face.layer_count(model, "num_layers"),
        "context_length": config.count("n_positions", 512),
        "embedding_length": config.count("d_model"),
        "feed_forward_length": config.count("d_ff"),
        "attention.head_count": config.count("num_heads"),
        "attention.key_length": config.count("d_kv"),
        "attention.value_length": config.count("d_kv"),
        "attention.layer_norm_epsilon": epsilon,
        "attention.layer_norm_rms_epsilon": epsilon,
        "attention.relative_buckets_count": config.count("relative_attention_num_buckets", 32),
    }
    # One embedding table is saved under any or all of three names.
    copies = [model.tensors.pop(name) for name in model.matching(r"^(shared|(en|de)coder\.embed_tokens)\.weight$")]
    if copies:
        model.add("shared.weight", copies[0])
