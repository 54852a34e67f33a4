"""Dream: Qwen 2 retrained as a diffusion model. Each token's logits still predict the next position."""

from puna import nn
from puna.models import hugging_face
from puna.models.checkpoint import Checkpoint
from puna.models.families.qwen import qwen
from puna.models.registry import converts, family
from puna.nn import Batch, Config, Value, Weights


@family("dream")
def dream(w: Weights, c: Config, batch: Batch) -> Value:
    return qwen(w, c, nn.denoising(c, batch, shifted=True, timed=True))


@converts("dream", "DreamModel")
def convert(model: Checkpoint) -> None:
    model.config.require(hidden_act="silu", use_sliding_window=False)
    hugging_face.describe_decoder(model)
    model.metadata["attention.causal"] = False
