"""Steps that the conversions of several image encoders share."""

from puna.models.checkpoint import Checkpoint
from puna.models.hugging_face import layer_count
from puna.models.settings import JsonConfig, Positive, Real
from puna.models.vision.colours import Colours


def processor(model: Checkpoint) -> JsonConfig:
    """The image processor's settings, which transformers once kept in a file of their own."""
    own = JsonConfig.read(model.folder / "preprocessor_config.json", optional=True)
    nested = JsonConfig.read(model.folder / "processor_config.json", optional=True).section("image_processor")
    return nested if nested.values else own


def describe_tower(model: Checkpoint, settings: JsonConfig, usual: Colours) -> None:
    """Write the ViT's sizes, and the processor's normalization. Fine-tuned models often lack that, and get `usual`.

    `model.config` must already be the vision section.
    """
    config = model.config
    settings.assume(**usual)
    settings.require(do_resize=True, do_rescale=True, rescale_factor=1 / 255, do_normalize=True)
    config.require(num_channels=3)
    model.metadata |= {
        "vision.block_count": layer_count(model),
        "vision.embedding_length": config.count("hidden_size"),
        "vision.feed_forward_length": config.count("intermediate_size"),
        "vision.attention.head_count": config.count("num_attention_heads"),
        "vision.attention.layer_norm_epsilon": config.real("layer_norm_eps", 1e-6),
        "vision.image_size": config.count("image_size"),
        "vision.patch_size": config.count("patch_size"),
        "vision.image_mean": list(settings.get("image_mean", tuple[Real, Real, Real])),
        "vision.image_std": list(settings.get("image_std", tuple[Positive, Positive, Positive])),
    }


def describe_rope(model: Checkpoint, base: float) -> None:
    """Write the RoPE base. `base` is the family's default."""
    stated = model.config.section("rope_parameters").real("rope_theta", model.config.real("rope_theta", base))
    model.metadata["vision.rope.freq_base"] = stated
