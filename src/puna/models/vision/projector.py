"""Traces the image encoder of a projector (mmproj) file, or the one that Ollama keeps in the model's own file."""

from puna.errors import ModelFileError, UnsupportedError
from puna.gguf import Metadata, ModelFile
from puna.models.ollama import Translation
from puna.models.vision import registry
from puna.nn import Config, Weights
from puna.nn.vision import VisionEncoder
from puna.nn.weights import TensorBinder

_AUDIO_PREFIXES = ("a.", "mm.a.")


def embedded_projector(model: ModelFile) -> ModelFile | None:
    """The encoder within one of Ollama's files, as the projector that llama.cpp would have for it."""
    text = Config(model.metadata, model.metadata.text("general.architecture"))
    if not any(name.startswith("v.") for name in model.embedded):
        return None
    if not (found := registry.translator(text.architecture)):
        raise UnsupportedError(f"puna does not run the image encoder in Ollama's {text.architecture[:80]} files")
    prefix = text.key("")
    stated = {f"clip.{key.removeprefix(prefix)}": v for key, v in model.metadata.items() if key.startswith(prefix)}
    tensors = {name: tensor for name, tensor in model.embedded.items() if not name.startswith("mtp.")}
    file = Translation(Metadata(stated | {"general.architecture": "clip"}), tensors)
    file.set("projector_type", found.kind)
    file.set("vision.projection_dim", text.width)
    found.translate(file)
    return ModelFile(model.paths, file.metadata, file.tensors)


def trace_vision(projector: ModelFile, model: Metadata, most_tokens: int | None) -> VisionEncoder:
    metadata = projector.metadata
    text = Config(model, model.text("general.architecture"))
    kind = metadata.text("clip.vision.projector_type", None) or metadata.text("clip.projector_type", None)
    if kind is None and metadata.flag("clip.has_llava_projector", False):  # the first files name no kind
        kind = "mlp"
    if kind is None:
        raise ModelFileError(f"{projector.path} is not a projector for images; use the model's mmproj file")
    family = registry.family(kind)
    config = Config(metadata, "clip.vision")
    if config.count("projection_dim", text.width) != text.width:
        raise ModelFileError(f"{projector.path} is the projector of another model; use this one's")
    file = Translation(metadata, projector.tensors)
    file.set_aside(*_AUDIO_PREFIXES)
    _unswap(file, config.width)
    if "v.blk.0.ln2.weight" not in file.tensors:  # since Gemma 4, llama.cpp's converter misnames Llama 4's ln2
        file.rename(r"\.attn_post_norm\.", ".ln2.")
    # These files have one key for the epsilon of both kinds of norm.
    config = config.assuming({"attention.layer_norm_rms_epsilon": config.epsilon("layer_norm_epsilon")})
    source = TensorBinder(file.tensors)
    vision = family(Weights(source, config), text, most_tokens)
    source.finish()
    return vision


def _unswap(file: Translation, width: int) -> None:
    """Early files call the first matrix of a feed-forward layer `ffn_down`, and the second `ffn_up`."""
    if file.rows("v.blk.0.ffn_down.weight") not in (None, width):
        for old, new in (("down", "first"), ("up", "down"), ("first", "up")):
            file.rename(rf"^(v\.blk\.\d+\.ffn_){old}\.", rf"\g<1>{new}.")
