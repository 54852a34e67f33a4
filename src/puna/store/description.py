"""The description of a model that `show` gives, and the summary that listings give."""

import math
import re
from typing import Any

import numpy as np

from puna import gguf
from puna.chat.renderers import stored_template
from puna.errors import PunaError
from puna.models.model_file import read_model
from puna.store import modelfile, parameters, weights
from puna.store.model import Description, StoredModel, Summary

_LONGEST_SHORT_LIST = 1024
_THINKING = r"\.Thinking\b|<(\w+:)?think(ing)?>|\[THINK\]|enable_thinking|reasoning_effort"
_MAX_SUMMARIES = 1024

# By the model's digest. Clients list models often, and reading each one's header takes tens of milliseconds.
_summaries: dict[str, Summary] = {}


def describe(model: StoredModel, verbose: bool) -> Description:
    file = read_model(model.path)
    info = _plain(file.metadata, verbose) | {"general.parameter_count": weights.parameter_count(file)}
    lines = [f"{name:<30} {parameters.spelled(value)}" for name, value in parameters.listed(model.parameters)]
    return Description(
        model=model,
        modelfile=modelfile.write(model),
        parameters="\n".join(lines),
        template=model.template or file.metadata.text("tokenizer.chat_template", ""),
        capabilities=_capabilities(model, file),
        model_info=info,
        projector_info=_plain(gguf.read_metadata(model.projectors[0]), verbose) if model.projectors else {},
        tensors=[
            {"name": tensor.name, "type": tensor.format.name, "shape": list(tensor.shape[::-1])}
            for tensor in file.tensors.values()
        ],
    )


def summarize(model: StoredModel) -> Summary:
    if len(_summaries) > _MAX_SUMMARIES:
        _summaries.clear()
    try:
        return _summaries.get(model.digest) or _summaries.setdefault(model.digest, _summary(model))
    except PunaError:  # The model is still listed, and using it names the fault.
        return Summary()


def _summary(model: StoredModel) -> Summary:
    file = read_model(model.path)
    architecture = file.metadata.text("general.architecture")
    return Summary(
        capabilities=_capabilities(model, file),
        context_length=file.metadata.integer(f"{architecture}.context_length", 0),
        embedding_length=file.metadata.integer(f"{architecture}.embedding_length", 0),
    )


def _capabilities(model: StoredModel, file: gguf.ModelFile) -> list[str]:
    metadata = file.metadata
    if f"{metadata.text('general.architecture')}.pooling_type" in metadata:
        return ["embedding"]
    found = ["completion"]
    template = stored_template(model.template, model.renderer, model.parser, metadata)
    if template:  # If it does not describe tools itself, puna does.
        found.append("tools")
    if re.search(_THINKING, template):
        found.append("thinking")
    if ".Suffix" in model.template or "tokenizer.ggml.fim_pre_token_id" in metadata:
        found.append("insert")
    return [*found, "vision"] if model.projectors or any(name.startswith("v.") for name in file.embedded) else found


def _plain(metadata: gguf.Metadata, verbose: bool) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, list | np.ndarray):
            kept = value if verbose or len(value) <= _LONGEST_SHORT_LIST else []
            return [plain(item) for item in (kept.tolist() if isinstance(kept, np.ndarray) else kept)]
        if isinstance(value, str):
            return value.encode(errors="replace").decode()
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return {key: plain(value) for key, value in metadata.items() if key != "tokenizer.chat_template"}
