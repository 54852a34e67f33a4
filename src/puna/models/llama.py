"""Llama, and the models that share its layout, such as Mistral and SmolLM."""

from puna.models import hugging_face
from puna.models.checkpoint import Checkpoint
from puna.models.registry import converts


@converts("llama", "LlamaForCausalLM", "MistralForCausalLM")
def convert(model: Checkpoint) -> None:
    model.config.require(hidden_act="silu")
    hugging_face.describe_decoder(model)
    hugging_face.interleave_rope(model)
    # This architecture has no window in GGUF, so early Mistral models are exact only within theirs.
    context = model.metadata["context_length"]
    model.metadata["context_length"] = min(context, model.config.count("sliding_window", context))
