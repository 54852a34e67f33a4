"""Granite 3, with or without experts: Granite 4 without its recurrent layers."""

from puna.models import hugging_face
from puna.models.checkpoint import Checkpoint
from puna.models.families import llama
from puna.models.families.granitehybrid import granitehybrid
from puna.models.registry import converts, family

family("granite")(granitehybrid)
family("granitemoe")(granitehybrid)


@converts("granite", "GraniteForCausalLM")
def convert(model: Checkpoint) -> None:
    llama.convert(model)
    scales = {
        "attention.scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    }
    model.metadata |= {ours: model.config.real(theirs, 1) for ours, theirs in scales.items()}


@converts("granitemoe", "GraniteMoeForCausalLM")
def convert_experts(model: Checkpoint) -> None:
    convert(model)
    model.rename(r"_moe\.input_linear\.weight$", "_moe.experts.gate_up_proj")
    model.rename(r"_moe\.router\.weight$", "_moe.router.layer.weight")
    hugging_face.gather_experts(model, model.config.count("num_local_experts"))
