"""LLaDA-MoE: a diffusion model with Qwen3-MoE's layers, whose router weights are not normalized."""

from puna import nn
from puna.models import hugging_face
from puna.models.checkpoint import Checkpoint
from puna.models.families import llada
from puna.models.families.qwen import qwen
from puna.models.registry import converts, family
from puna.nn import Batch, Config, Value, Weights


@family("llada-moe")
def llada_moe(w: Weights, c: Config, batch: Batch) -> Value:
    return qwen(w.assuming({"expert_weights_norm": False}), c, nn.denoising(c, batch, block_length=llada.BLOCK_LENGTH))


@converts("llada-moe", "LLaDAMoEModel", "LLaDAMoEModelLM")
def convert(model: Checkpoint) -> None:
    config = model.config
    config.require(hidden_act="silu", norm_topk_prob=False, clip_qkv=None, moe_router_score_function="softmax")
    config.require(routed_scaling_factor=1)
    inner = config.count("expert_intermediate_size")
    # The mask token's id appears only in the model's own code.
    config.assume(intermediate_size=inner, rms_norm_eps=1e-5, mask_token_id=156895)
    hugging_face.describe_decoder(model)
    hugging_face.gather_experts(model, config.count("num_experts"))
    model.metadata |= {"expert_feed_forward_length": inner, **llada.KEYS}
