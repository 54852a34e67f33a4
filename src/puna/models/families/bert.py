"""BERT and XLM-RoBERTa encoders, for embedding and reranking."""

import base64
from collections.abc import Callable
from functools import partial

import numpy as np

from puna import nn
from puna.errors import ModelFileError
from puna.models import hugging_face, pooling
from puna.models.checkpoint import Checkpoint
from puna.models.ollama import TOKENIZER, Translation
from puna.models.registry import converts, family, from_ollama
from puna.models.settings import Whole
from puna.nn import Batch, Config, Value, Weights


@family("bert")
def bert(w: Weights, c: Config, batch: Batch) -> Value:
    batch = batch.bidirectional()
    x = nn.embed(w.token_embd, batch) + nn.embed_positions(w.position_embd, batch)
    return encoder(w, x, batch, partial(nn.mlp, activation=nn.exact_gelu))


def encoder(
    w: Weights, x: Value, batch: Batch, mlp: Callable[[Weights, Value], Value], rope: nn.Rope | None = None
) -> Value:
    """The encoder stack after the token embeddings. Nomic BERT uses it too."""
    if w.token_types:
        x += nn.embed_segments(w.token_types, batch)
    x = nn.layer_norm(w.token_embd_norm, x)
    for layer in w.layers:
        x = nn.layer_norm(layer.attn_output_norm, x + nn.self_attention(layer, x, batch, rope))
        x = nn.layer_norm(layer.layer_output_norm, x + mlp(layer, x))
    return nn.encoder_head(w, x, batch)


@converts("bert", "BertModel", "BertForMaskedLM", "BertForPreTraining")
def convert(model: Checkpoint) -> None:
    _convert_encoder(model)
    model.drop(r"^(pooler|cls\.predictions|cls\.seq_relationship)\.")  # Heads that only pre-training uses.
    pooling.describe(model)


@converts("bert", "BertForSequenceClassification")
def convert_reranker(model: Checkpoint) -> None:
    _convert_encoder(model)
    model.rename(r"^pooler\.dense\.", "cls.")
    model.rename(r"^classifier\.", "cls.output.")
    pooling.describe_classifier(model)


@converts("bert", "XLMRobertaModel", "XLMRobertaForMaskedLM")
def convert_roberta(model: Checkpoint) -> None:
    _convert_roberta(model)
    model.drop(r"^lm_head\.")
    pooling.describe(model)


@converts("bert", "XLMRobertaForSequenceClassification")
def convert_roberta_reranker(model: Checkpoint) -> None:
    _convert_roberta(model)
    model.rename(r"^classifier\.dense\.", "cls.")
    model.rename(r"^classifier\.out_proj\.", "cls.output.")
    pooling.describe_classifier(model)


def _convert_roberta(model: Checkpoint) -> None:
    model.rename(r"^roberta\.", "")
    _convert_encoder(model)
    model.drop(r"^pooler\.")
    first = model.config.get("pad_token_id", Whole, 1) + 1  # RoBERTa's position ids start here.
    model.metadata["context_length"] = max(0, model.metadata["context_length"] - first)
    model.rearrange(r"\.position_embeddings\.", lambda rows: rows[first:])


def _convert_encoder(model: Checkpoint) -> None:
    model.config.require(hidden_act="gelu", position_embedding_type="absolute", is_decoder=False)
    describe_encoder(model)


def describe_encoder(model: Checkpoint) -> None:
    config = model.config
    hugging_face.describe_transformer(model)
    model.metadata |= {
        "attention.causal": False,
        "attention.layer_norm_epsilon": config.real("layer_norm_eps", 1e-12),
        "tokenizer.ggml.token_type_count": config.count("type_vocab_size", 2),
    }
    model.rename(r"^bert\.", "")
    model.rename(r"\.gamma$", ".weight")
    model.rename(r"\.beta$", ".bias")
    model.drop(r"^embeddings\.position_ids$")


@from_ollama("bert")
def translate(file: Translation) -> None:
    """Snowflake's Arctic Embed 2 has its character map in base 64, a letter to an entry."""
    if isinstance(file.values.get(key := TOKENIZER + "precompiled_charsmap"), list):
        try:
            file.values[key] = np.frombuffer(base64.b64decode("".join(file.metadata.texts(key))), np.uint8)
        except ValueError as error:
            raise ModelFileError(f"the model's {key} is not base 64; download the model again") from error
