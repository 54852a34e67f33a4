"""From the keywords of llama-cpp-python's constructor to those of `puna.load`, and its downloads."""

import logging
import os
from fnmatch import fnmatch
from typing import Any

import puna
from puna import store
from puna.errors import ModelNotFoundError, RequestError, UnsupportedError
from puna.gguf import Metadata
from puna.options.loading import KV_TYPES, KVType

log = logging.getLogger("puna")

_USUAL_CONTEXT = 512
_KV_TYPES = {8: "q8_0", 2: "q4_0"}  # by ggml's numbers
_CHAT_FORMATS: dict[str | None, str | None] = {
    **dict.fromkeys(["chatml", "chatml-function-calling", "qwen"], "chatml"),
    **{name: name for name in ("gemma", "vicuna", "zephyr")},
    "llama-2": "llama2",
    "llama-3": "llama3",
    "mistral-instruct": "mistral",
    "chat_template.default": None,
    None: None,
}
# These tune llama.cpp's own engine, or turn on what puna always has.
_HINTS = {
    *("split_mode", "main_gpu", "tensor_split", "use_mmap", "use_mlock", "numa", "n_batch", "n_ubatch"),
    *("n_threads_batch", "offload_kqv", "flash_attn", "op_offload", "swa_full", "no_perf", "verbose"),
    *("logits_all", "embedding", "draft_model", "lora_base"),
}
# These change a model's results. Each has the values that ask for nothing.
_DEMANDS: dict[str, tuple[object, ...]] = {
    "kv_overrides": ({},),
    "rope_scaling_type": (-1,),
    "rope_freq_base": (0,),
    "rope_freq_scale": (0,),
    "yarn_ext_factor": (-1,),
    "yarn_attn_factor": (-1, 1),
    "yarn_beta_fast": (-1, 32),
    "yarn_beta_slow": (-1, 1),
    "yarn_orig_ctx": (0,),
    "tokenizer": (),
    "spm_infill": (False,),
}


def find(model_path: str | os.PathLike[str]) -> store.ModelSource:
    """A file, a folder or a stored model. Nothing is downloaded, and as there, a wrong path is a ValueError."""
    path = os.path.expanduser(model_path)
    try:
        return store.resolve(path) if os.path.exists(path) else store.find(path)
    except (ModelNotFoundError, RequestError) as error:
        cause = error if os.path.exists(path) else f"Model path does not exist: {path}"
        raise RequestError(str(cause)) from error


def check_keywords(keywords: dict[str, Any], metadata: Metadata) -> None:
    """Refuse those that would change the model. Stating the rope that the file has anyway changes nothing."""
    prefix = metadata.text("general.architecture")
    own = {
        "rope_freq_base": metadata.number(f"{prefix}.rope.freq_base", 10000),
        "rope_freq_scale": 1 / (metadata.number(f"{prefix}.rope.scaling.factor", 1) or 1),
    }
    for name, value in keywords.items():
        if name in _DEMANDS and value not in (None, own.get(name), *_DEMANDS[name]):
            remedy = "leave it out" if name in ("tokenizer", "spm_infill") else "write it into a copy with puna.edit"
            raise UnsupportedError(f"puna does not support {name} with this value; {remedy}")
    if unknown := [name for name in keywords if name not in _HINTS and name not in _DEMANDS]:
        log.warning("as in llama-cpp-python, these keywords of Llama have no effect: %s", ", ".join(unknown))


def context(n_ctx: int | None, metadata: Metadata) -> int | None:
    """None leaves a model its own, which for an embedding model is the length that it was made for."""
    prefix = metadata.text("general.architecture")
    trained = metadata.integer(f"{prefix}.context_length", n_ctx or _USUAL_CONTEXT)
    if n_ctx is None:
        return None if metadata.integer(f"{prefix}.pooling_type", 0) else min(_USUAL_CONTEXT, trained)
    if n_ctx > trained:
        log.warning("n_ctx is %d, but the model was trained on %d, so it keeps its own context", n_ctx, trained)
    return n_ctx if 0 < n_ctx <= trained else None


def chat_template(chat_format: str | None) -> str | None:
    if chat_format not in _CHAT_FORMATS:
        known = ", ".join(filter(None, _CHAT_FORMATS))
        raise UnsupportedError(f"puna has no chat_format {chat_format!r}; leave it out for the model's, or use {known}")
    return _CHAT_FORMATS[chat_format]


def projector(chat_handler: object) -> str | None:
    """Of a handler for images, only its file is needed."""
    if chat_handler is not None and not hasattr(chat_handler, "clip_model_path"):
        raise UnsupportedError("puna runs no chat_handler; leave it out, and the model's own template is used")
    return getattr(chat_handler, "clip_model_path", None)


def kv_type(type_k: int | None, type_v: int | None) -> KVType:
    """Keys and values share a type here, which is never less precise than either that was asked for."""
    asked = {_KV_TYPES.get(number or 0, "f16") for number in (type_k, type_v)}
    return next(name for name in KV_TYPES if name in asked)


def adapters(lora_path: str | None, lora_scale: float) -> list[puna.Adapter] | None:
    return [puna.Adapter(lora_path, lora_scale)] if lora_path else None


def download(repo_id: str, patterns: list[str], **folders: Any) -> str:
    """Download the one file that each pattern matches, and give the path of the first."""
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HTTPError  # type: ignore[attr-defined]  # Of whichever HTTP client it uses.

    api = HfApi()
    try:
        files = api.list_repo_files(repo_id)
        chosen = [_only_match(repo_id, files, pattern) for pattern in patterns]
        paths = [str(api.hf_hub_download(repo_id, file, **folders)) for file in chosen]
    except (OSError, HTTPError) as error:
        raise ModelNotFoundError(f"cannot download {repo_id}: {' '.join(str(error).split())}") from error
    return paths[0]


def _only_match(repo_id: str, files: list[str], pattern: str) -> str:
    matches = [file for file in files if fnmatch(file, pattern)]
    if len(matches) != 1:
        choices = ", ".join(matches or [file for file in files if file.endswith(".gguf")]) or "no GGUF file"
        raise RequestError(f"{len(matches)} files of {repo_id} match {pattern!r}, and one must; it has {choices}")
    return matches[0]
