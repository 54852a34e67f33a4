"""The model files that the engines share. Each is made on first use."""

import click
import platformdirs
from huggingface_hub import snapshot_download
from shapes import SHAPES, write_random_model

import puna
from puna.files import replacing

CACHE = platformdirs.user_cache_path("puna-benchmarks", appauthor=False)
REPOSITORIES = {
    "1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "marco": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "smolvlm": "HuggingFaceTB/SmolVLM-256M-Instruct",
}


def checkpoint(model):
    return snapshot_download(REPOSITORIES[model], allow_patterns=["*.json", "model.safetensors"])


def model_file(folder, name, llama_cpp):
    """The file for a name such as 1.7b-q4_k_m. If it is missing, puna converts it and llama.cpp quantizes it."""
    path = folder / f"{name}.gguf"
    model, type = name.split("-")
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        click.echo(f"Making {path}", err=True)
        if model == "random":
            write_random_model(SHAPES[type], path)
        elif type in ("f32", "f16"):
            puna.convert(checkpoint(model), path, type)
        else:
            source = model_file(folder, f"{model}-f16", llama_cpp)
            with replacing(path) as partial:
                llama_cpp.run("quantize", source=source, out=partial, type=type)
    return path


def vision_files(models, type, side):
    """The model, and a projector that states this longest side."""
    path = models / f"smolvlm-{type}.gguf"
    projector = models / f"mmproj-smolvlm-{type}-{side}.gguf"
    if not projector.exists():
        models.mkdir(parents=True, exist_ok=True)
        _, made = puna.convert(checkpoint("smolvlm"), path, type)
        puna.edit(made, projector, set={"clip.vision.preproc_image_size": side})
    return {"path": path, "projector": projector}
