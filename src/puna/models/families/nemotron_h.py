"""Nemotron-H: each layer is a single block, which is Mamba2, attention without RoPE, an MLP or an MoE."""

from puna import nn
from puna.errors import UnsupportedError
from puna.models import hugging_face, mtp, recurrence
from puna.models.checkpoint import Checkpoint
from puna.models.ollama import VISION, Translation
from puna.models.registry import converts, family, from_ollama
from puna.nn import Batch, Config, Value, Weights

_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}
_OLD_KEYS = {"n_groups": "mamba_n_groups", "conv_kernel": "mamba_d_conv", "head_dim": "attention_head_dim"}


@family("nemotron_h")
@family("nemotron_h_moe")
def nemotron_h(w: Weights, c: Config, batch: Batch) -> Value:
    x = nn.embed(w.token_embd, batch)
    for layer in w.layers:
        normed = nn.rms_norm(layer.attn_norm, x)
        if batch.nextn is not None:  # an MTP head holds an attention block and an MoE block
            x += nn.self_attention(layer, normed, batch)
            x += _experts(layer, nn.rms_norm(layer.post_attention_norm, x))
        elif layer.config.count("feed_forward_length", low=0):
            x += _experts(layer, normed) if layer.ffn_gate_inp else nn.mlp(layer, normed, _squared_relu)
        else:
            x += (nn.self_attention if layer.config.kv_heads else nn.mamba2)(layer, normed, batch)
    return nn.lm_head(w, x, batch)


def _squared_relu(x: Value) -> Value:
    positive = nn.relu(x)
    return positive * positive


def _experts(layer: Weights, x: Value) -> Value:
    """The routed experts may work on a shorter, latent vector."""
    latent = layer.config.count("moe_latent_size", 0, low=0)
    chosen = nn.route(layer, x, nn.SIGMOID, normalized=False)
    y = nn.ungated_experts(layer, nn.linear(layer.ffn_latent_down, x, latent) if latent else x, _squared_relu, chosen)
    routed = nn.linear(layer.ffn_latent_up, y, x.width) if latent else y
    return routed + nn.shared_expert(layer, x, _squared_relu, gated=False)


@converts("nemotron_h", "NemotronHForCausalLM")
def convert(model: Checkpoint) -> None:
    config = model.config
    pattern = _pattern(model)
    config.require(mlp_hidden_act="relu2", mamba_hidden_act="silu", use_bias=False)
    config.assume(**{key: config.values[old] for key, old in _OLD_KEYS.items() if old in config})
    config.values |= {"num_hidden_layers": len(pattern), "rms_norm_eps": config.real("layer_norm_epsilon", 1e-5)}
    model.rename(r"^model\.", "backbone.")
    has_head = _place_head(model, len(pattern))
    hugging_face.describe_decoder(model)
    recurrence.place_attention(model, (letter == "*" for letter in pattern))
    heads = config.count("mamba_num_heads")
    sizes = heads * config.count("mamba_head_dim"), config.count("ssm_state_size"), heads, config.count("n_groups")
    recurrence.convert_mamba2(model, config.count("conv_kernel"), *sizes)

    width = config.count("moe_intermediate_size" if "E" in pattern else "intermediate_size")
    model.metadata["feed_forward_length"] = [width if letter in "-E" else 0 for letter in pattern]
    if "E" in pattern:
        _convert_experts(model)
    if has_head:
        for key in ("attention.head_count_kv", "feed_forward_length"):
            model.metadata[key].append(max(model.metadata[key]))
        mtp.describe(model)


def _place_head(model: Checkpoint, layer: int) -> bool:
    """Merge the MTP head's attention and MoE layers into one layer after the stack. Returns whether there is a head."""
    if not model.matching(r"^mtp\."):
        return False
    if _pattern(model, "mtp_") != "*E":
        raise UnsupportedError(f"{model.config.path} has a drafting head of other layers than attention, then experts")
    model.rename(r"^mtp\.layers\.0\.(?=(eh_proj|enorm|hnorm)\.)", f"model.layers.{layer}.")
    model.rename(r"^mtp\.layers\.1\.final_layernorm\.", f"model.layers.{layer}.shared_head_norm.")
    model.rename(r"^mtp\.layers\.1\.norm\.", f"blk.{layer}.post_attention_norm.")
    model.rename(r"^mtp\.layers\.[01]\.", f"backbone.layers.{layer}.")
    return True


def _pattern(model: Checkpoint, prefix: str = "") -> str:
    """The kind of each layer as a letter: M for Mamba2, * for attention, - for an MLP and E for an MoE."""
    config = model.config
    if (key := f"{prefix}layers_block_type") in config:
        pattern = "".join(_LETTERS.get(kind, "?") for kind in config.get(key, list[str]))
    else:
        pattern = config.get(f"{prefix}hybrid_override_pattern", str)
    if not any(set(pattern) <= set(letters) for letters in ("M*-", "M*E")):
        raise UnsupportedError(f"{config.path} has unknown layers, or feed-forward layers beside layers of experts")
    return pattern


def _convert_experts(model: Checkpoint) -> None:
    config = model.config
    model.architecture = "nemotron_h_moe"
    model.rename(r"\.experts\.(up|down)_proj$", r"\g<0>.weight")
    hugging_face.gather_experts(model, config.count("n_routed_experts"))
    model.rename(r"^backbone\.(layers\.\d+)\.mixer\.experts", r"model.\1.mlp.experts")
    model.rename(r"_correction_bias$", "_correction.bias")
    model.metadata |= {
        "expert_feed_forward_length": config.count("moe_intermediate_size"),
        "expert_shared_feed_forward_length": config.count("moe_shared_expert_intermediate_size"),
        "expert_weights_norm": config.get("norm_topk_prob", bool, True),
        "expert_weights_scale": config.real("routed_scaling_factor", 1),
        "expert_group_count": config.count("n_group", 1),
        "expert_group_used_count": config.count("topk_group", 1),
    }
    if "moe_latent_size" in config:
        model.metadata["moe_latent_size"] = config.count("moe_latent_size")


@from_ollama("nemotron_h_moe")
def translate(file: Translation) -> None:
    if head := file.add_mtp_layer():  # a layer of attention and a layer of experts, which GGUF makes one
        file.rename(r"^mtp\.layers\.0\.(eh_proj|enorm|hnorm)\.", rf"{head}nextn.\1.")
        file.rename(r"^mtp\.layers\.1\.final_layernorm\.", f"{head}nextn.shared_head_norm.")
        file.rename(r"^mtp\.layers\.1\.attn_norm\.", f"{head}post_attention_norm.")
        file.rename(r"^mtp\.layers\.[01]\.", head)
    file.set_aside("mtp.")
    for name in file.tensors:
        if name.endswith(".ffn_latent_in.weight"):
            file.default("moe_latent_size", file.rows(name))
    file.rename(r"\.ffn_latent_in\.", ".ffn_latent_down.")
    file.rename(r"\.ffn_latent_out\.", ".ffn_latent_up.")


@from_ollama("nemotron_h_omni")
def translate_omni(file: Translation) -> None:
    file.set_aside("a.", *VISION)
    file.rename_architecture(
        "nemotron_h_moe" if file.has("expert_count") and file.count("expert_count") else "nemotron_h"
    )
    translate(file)
