"""The language models of Qwen2-VL, Qwen2.5-VL and Qwen3-VL: Qwen 2 and 3, with M-RoPE."""

from functools import partial

import numpy as np

from puna import nn
from puna.gguf.lazy_tensor import Array
from puna.models import hugging_face
from puna.models.checkpoint import Checkpoint
from puna.models.families import qwen
from puna.models.ollama import VISION, Translation
from puna.models.registry import converts, family, from_ollama
from puna.models.settings import Whole
from puna.nn import Batch, Config, Task, Value, Weights
from puna.nn.batch import POOLINGS, Framing

_ANSWER = "<|im_end|>\n<|im_start|>assistant\n"
_EMBEDS = Framing(
    "<|im_start|>system\n{instruction}<|im_end|>\n<|im_start|>user\n{text}" + _ANSWER, "Represent the user's input."
)
_USUAL_SEARCH = "Given a search query, retrieve relevant candidates that answer the query."
_RERANKS = Framing(
    qwen.JUDGE + "<Instruct>: {instruction}<Query>:{query}\n<Document>:{document}" + _ANSWER, _USUAL_SEARCH
)


@family("qwen2vl")
def qwen2vl(w: Weights, c: Config, batch: Batch) -> Value:
    return qwen.decoder(w, batch, nn.rope(w, batch, mrope="sections"))


@family("qwen3vl")
@family("qwen3vlmoe")
def qwen3vl(w: Weights, c: Config, batch: Batch) -> Value:
    result = qwen.decoder(w, batch, nn.rope(w, batch, mrope="interleaved"))
    # llama.cpp's converter gives the embedder no prompt, and the reranker that of Qwen3-Reranker.
    batch.outcome.framing = {Task.EMBED: _EMBEDS, Task.RERANK: _RERANKS}.get(batch.outcome.task)
    return result


@converts("qwen2vl", "Qwen2VLForConditionalGeneration", "Qwen2_5_VLForConditionalGeneration")
def convert_qwen2(model: Checkpoint) -> None:
    hugging_face.keep_text_model(model)
    model.drop(r"^(model\.)?visual\.")  # the published configs have no text_config
    model.config.assume(mrope_section=[16, 24, 24], rope_theta=1e6, rms_norm_eps=1e-5)
    qwen.convert(model)


@converts("qwen3vl", "Qwen3VLForConditionalGeneration")
def convert_qwen3(model: Checkpoint) -> None:
    _keep_qwen3(model)
    model.config.assume(head_dim=128)
    name = model.name.lower()  # Only the name marks a reranker or an embedding model.
    if "qwen3-vl-reranker" in name:
        qwen.convert_reranker(model, _RERANKS.prompt.replace("{instruction}", _USUAL_SEARCH))
        return
    if "qwen3-vl-embedding" in name:
        model.metadata["pooling_type"] = POOLINGS.index("last")
    qwen.convert(model)


@converts("qwen3vlmoe", "Qwen3VLMoeForConditionalGeneration")
def convert_with_experts(model: Checkpoint) -> None:
    def by_rows(depth: int, experts: Array) -> Array:
        """The published matrices are transposed, and those that transformers saves may not be."""
        return experts if experts.shape[-1] == depth else experts.swapaxes(1, 2)

    _keep_qwen3(model)
    config = model.config
    config.assume(norm_topk_prob=True)
    config.require(norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=[])
    model.rearrange(r"\.experts\.gate_up_proj$", partial(by_rows, config.count("hidden_size")))
    model.rearrange(r"\.experts\.down_proj$", partial(by_rows, config.count("moe_intermediate_size")))
    qwen.convert_experts(model)


def _keep_qwen3(model: Checkpoint) -> None:
    taps = model.config.section("vision_config").get("deepstack_visual_indexes", list[Whole], [8, 16, 24])
    model.metadata["n_deepstack_layers"] = len(taps)
    hugging_face.keep_text_model(model)
    model.config.assume(mrope_section=[24, 20, 20], rope_theta=5e5)


@from_ollama("qwen25vl")
def translate_qwen2(file: Translation) -> None:
    file.rename_architecture("qwen2vl")
    file.set_aside(*VISION)
    file.pad_rope_sections("rope.mrope_section")
    file.default("rope.dimension_sections", np.array([16, 24, 24, 0]))


@from_ollama("qwen3vl", "qwen3vlmoe")
def translate_qwen3(file: Translation) -> None:
    file.set_aside(*VISION)
    file.pad_rope_sections("rope.mrope_section")
    file.default("rope.dimension_sections", np.array([24, 20, 20, 0]))
    file.default("n_deepstack_layers", len(file.metadata.integers(file.key("vision.deepstack_visual_indexes"), ())))
