"""Granite 3, with or without experts: Granite 4 without its recurrent layers."""

from puna.models.checkpoint import Checkpoint
from puna.models.families import granitehybrid, llama
from puna.models.registry import converts, family

family("granite")(granitehybrid.granitehybrid)
family("granitemoe")(granitehybrid.granitehybrid)


@converts("granite", "GraniteForCausalLM")
def convert(model: Checkpoint) -> None:
    llama.convert(model)
    granitehybrid.describe_scales(model)


@converts("granitemoe", "GraniteMoeForCausalLM")
def convert_experts(model: Checkpoint) -> None:
    convert(model)
    granitehybrid.gather_experts(model, model.config.count("num_local_experts"))
