"""Mamba, FalconMamba and Mamba2: one recurrent layer after another, and nothing else."""

from puna import nn
from puna.models import recurrence
from puna.models.checkpoint import Checkpoint
from puna.models.registry import converts, family
from puna.nn import Batch, Config, Value, Weights, recurrent


@family("mamba")
@family("mamba2")
def mamba(w: Weights, c: Config, batch: Batch) -> Value:
    x = nn.embed(w.token_embd, batch)
    mix = recurrent.mamba if c.architecture == "mamba" else recurrent.mamba2
    for layer in w.layers:
        x += mix(layer, nn.rms_norm(layer.attn_norm, x), batch)
    return nn.lm_head(w, x, batch)


@converts("mamba", "MambaForCausalLM", "FalconMambaForCausalLM")
def convert(model: Checkpoint) -> None:
    config = model.config
    config.assume(tie_word_embeddings=True)
    _describe(model)
    inner = config.count("intermediate_size", config.count("expand", 2) * config.count("hidden_size"))
    sizes = config.count("state_size", 16), recurrence.step_rank(model, "time_step_rank")
    recurrence.convert_mamba(model, config.count("conv_kernel", 4), inner, *sizes)
    model.metadata["ssm.dt_b_c_rms"] = config.get("architectures", list[str])[0].startswith("Falcon")


@converts("mamba2", "Mamba2ForCausalLM")
def convert_mamba2(model: Checkpoint) -> None:
    config = model.config
    _describe(model)
    inner = config.count("expand", 2) * config.count("hidden_size")
    sizes = config.count("state_size", 128), config.count("num_heads"), config.count("n_groups", 8)
    recurrence.convert_mamba2(model, config.count("conv_kernel", 4), inner, *sizes)
    model.metadata["attention.head_count"] = config.count("num_heads")  # where some releases of llama.cpp look for it


def _describe(model: Checkpoint) -> None:
    model.config.require(hidden_act="silu", use_bias=False)
    model.rename(r"^model\.(?=backbone|lm_head)", "")  # as Codestral Mamba was first saved
    recurrence.describe_without_attention(model)
    model.metadata["attention.layer_norm_rms_epsilon"] = model.config.real("layer_norm_epsilon", 1e-5)
