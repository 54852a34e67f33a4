"""The store's plain data: what a model is, and what one is made from."""

from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

Origin = Literal["puna", "ollama", "huggingface", "file"]


@dataclass(frozen=True, kw_only=True)
class Details:
    """A model's details, under the names that Ollama's API gives them."""

    parent_model: str = ""
    format: str = "gguf"
    family: str = ""
    families: list[str] = field(default_factory=list)
    parameter_size: str = ""
    quantization_level: str = ""


@dataclass(frozen=True, kw_only=True)
class Directives:
    """What a Modelfile says besides its files. Empty means not stated."""

    template: str = ""  # in Go's template language, unless it is marked as Jinja
    system: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)  # under Ollama's names, such as num_ctx
    messages: list[dict[str, Any]] = field(default_factory=list)
    licenses: list[str] = field(default_factory=list)
    renderer: str = ""
    parser: str = ""
    requires: str = ""  # a version of Ollama, which says nothing about what puna can run


@dataclass(frozen=True, kw_only=True)
class ModelSource(Directives):
    """All that loading needs: files, and how to use them."""

    path: Path  # the GGUF file, or its first shard
    projectors: list[Path] = field(default_factory=list)
    adapters: list[Path] = field(default_factory=list)
    draft: Path | None = None


@dataclass(frozen=True, kw_only=True)
class StoredModel(ModelSource):
    name: str  # in its shortest full form, such as llama3.2:1b or hf.co/owner/repo:Q4_K_M
    digest: str  # 64 hexadecimal digits, which change when anything about the model does
    size: int
    modified: datetime
    details: Details
    origin: Origin  # whose folder it is in; only puna's own can be removed


@dataclass(frozen=True, kw_only=True)
class Recipe(Directives):
    """What `create` makes a model from: a stored model's name, or blobs as {file name: digest}."""

    base: str = ""
    files: dict[str, str] = field(default_factory=dict)
    draft_files: dict[str, str] = field(default_factory=dict)
    adapters: dict[str, str] = field(default_factory=dict)
    quantize: str = ""
    draft_quantize: str = ""


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What a listing adds to a stored model by reading its header. Empty means not known."""

    capabilities: list[str] = field(default_factory=list)
    context_length: int = 0
    embedding_length: int = 0


@dataclass(frozen=True, kw_only=True)
class Description:
    """What `show` adds to a stored model by reading its files."""

    model: StoredModel
    modelfile: str
    parameters: str  # a line each, as Ollama prints them
    template: str  # the stored Go template, or else the file's Jinja one
    capabilities: list[str]  # of completion, embedding, tools, thinking, insert and vision
    model_info: dict[str, Any]  # the GGUF metadata, fit for JSON
    projector_info: dict[str, Any]
    tensors: list[dict[str, Any]]  # name, type and shape, the row width first

    def plain(self) -> dict[str, Any]:
        """As Ollama's API gives it."""
        model = self.model
        fields = {name: value for name, value in vars(self).items() if name != "model"}
        fields |= {name: getattr(model, name) for name in ("system", "messages", "renderer", "parser", "requires")}
        fields |= {"license": "\n".join(model.licenses), "details": model.details, "modified_at": model.modified}
        return {name: value for name, value in fields.items() if value}
