"""Qwen 2 and 3, with or without experts. Qwen 3 also has models that embed and rerank."""

import logging

from puna import nn
from puna.models import hugging_face, pooling
from puna.models.checkpoint import Checkpoint
from puna.models.registry import converts, family
from puna.models.settings import JsonConfig, Whole
from puna.nn import Batch, Config, Value, Weights

JUDGE = (  # The system prompt that the rerankers were trained with.
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
_RERANK_PROMPT = JUDGE + (
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_RERANK_KEY = "tokenizer.chat_template.rerank"


@family("qwen2")
@family("qwen3")
@family("qwen3moe")
def qwen(w: Weights, c: Config, batch: Batch) -> Value:
    if c.key("rope.freq_base") not in c.metadata:  # as in the first files of Qwen 1.5
        logging.getLogger("puna").warning("the model does not state its rope base, so puna takes Qwen's usual one")
    return decoder(w, batch, nn.rope(w.assuming({"rope.freq_base": 1e6}), batch))


def decoder(w: Weights, batch: Batch, rope: nn.Rope) -> Value:
    """The decoder stack, shared with Qwen-VL, whose images may add DeepStack features after the first layers."""
    x = nn.embed(w.token_embd, batch)
    for i, layer in enumerate(w.layers, 1):
        x += nn.self_attention(layer, nn.rms_norm(layer.attn_norm, x), batch, rope)
        x += nn.feed_forward(layer, nn.rms_norm(layer.ffn_norm, x), nn.silu)
        if batch.layout.input_embedding_width > i * x.width:
            x += nn.input_embeddings(batch, i * x.width, x.width)
    return nn.lm_head(w, x, batch)


@family("qwen2moe")
def qwen2moe(w: Weights, c: Config, batch: Batch) -> Value:
    return qwen(w.assuming({"expert_weights_norm": False}), c, batch)


@converts("qwen2", "Qwen2ForCausalLM", "Qwen2Model")
def convert(model: Checkpoint) -> None:
    pooling.describe(model)
    _convert_decoder(model)


@converts("qwen3", "Qwen3ForCausalLM", "Qwen3Model")
def convert_qwen3(model: Checkpoint) -> None:
    model.config.assume(head_dim=128)
    is_reranker = "qwen3-reranker" in model.name.lower()  # Only the name marks it as a reranker.
    (convert_reranker if is_reranker else convert)(model)


def convert_reranker(model: Checkpoint, prompt: str = _RERANK_PROMPT) -> None:
    _convert_decoder(model)
    words = JsonConfig.read(model.folder / "tokenizer.json").section("model").section("vocab")
    rows = [words.get(word, Whole) for word in ("yes", "no")]
    if "lm_head.weight" not in model.tensors:
        model.add("lm_head.weight", model.tensor("model.embed_tokens.weight"))
    model.split(r"^lm_head\.", {"cls.output.": lambda head: head[rows]})
    pooling.describe_classifier(model)
    model.metadata |= {"classifier.output_labels": ["yes", "no"], _RERANK_KEY: prompt}


@converts("qwen3", "Qwen3ForSequenceClassification")
def convert_classifier(model: Checkpoint) -> None:
    model.config.assume(head_dim=128)
    pooling.describe_classifier(model)
    _convert_decoder(model)
    model.rename(r"^score\.", "cls.output.")
    model.metadata[_RERANK_KEY] = _RERANK_PROMPT


@converts("qwen2moe", "Qwen2MoeForCausalLM")
@converts("qwen3moe", "Qwen3MoeForCausalLM")
def convert_experts(model: Checkpoint) -> None:
    config = model.config
    _convert_decoder(model)
    hugging_face.gather_experts(model, config.count("num_experts" if "num_experts" in config else "num_local_experts"))
    model.metadata["expert_feed_forward_length"] = config.count("moe_intermediate_size")
    model.metadata["expert_weights_norm"] = config.get("norm_topk_prob", bool, False)
    if "shared_expert_intermediate_size" in config:
        model.metadata["expert_shared_feed_forward_length"] = config.get("shared_expert_intermediate_size", Whole)


def _convert_decoder(model: Checkpoint) -> None:
    model.config.require(hidden_act="silu", use_sliding_window=False)
    hugging_face.restore_prefix(model)
    hugging_face.describe_decoder(model)
