"""How sentence-transformers prepares a text for a model: its length limit, its prompts and its letter case."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec

from puna.errors import ModelFileError
from puna.gguf import ModelFile, fetch
from puna.models.settings import JsonConfig
from puna.nn import Config

# The files that `from_folder` reads. Early releases of that library named the first after the architecture.
FILES = r"(sentence_[\w-]+_config|config_sentence_transformers|tokenizer_config|\d+_Pooling/config)\.json"

_NO_LIMIT = 2**31 - 1  # transformers writes 1e30 for it
_Length = Annotated[float, msgspec.Meta(ge=1)]

# GGUF files from other converters lose the limit. These popular models have one far below their 512 positions. Each is
# recognized by its name, or by a prefix of the SHA-256 of its first norm, a tensor that every converter leaves in F32.
_PUBLISHED_LENGTHS = {
    ("all-minilm-l6-v2", "75076e095d717aab"): 256,
    ("all-minilm-l12-v2", "1f1c7b681db33d62"): 128,
    ("paraphrase-multilingual-minilm-l12-v2", "c3d41a6623ebb1f1"): 128,
}


@dataclass(frozen=True)
class SentenceSettings:
    """The fields have that library's names, and are GGUF keys under the architecture's prefix."""

    max_seq_length: int | None = None  # None if the file does not say
    do_lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    include_prompt: bool = True  # whether the prompt's tokens are pooled

    def __post_init__(self) -> None:
        if self.default_prompt_name is not None and self.default_prompt_name not in self.named_prompts:
            name = self.default_prompt_name[:80]
            raise ModelFileError(f"the model's default_prompt_name is {name!r}, but it has no prompt of that name")

    @property
    def named_prompts(self) -> dict[str, str]:
        """The prompts by name. "query" and "document" always exist, so callers need not check for them."""
        return {"query": "", "document": ""} | self.prompts

    @classmethod
    def from_folder(cls, folder: Path) -> "SentenceSettings":
        transformer = _first(folder, "sentence_bert_config.json", "sentence_*_config.json")
        model = _first(folder, "config_sentence_transformers.json")
        # Newer releases of that library keep the limit with the tokenizer, as cross-encoders always have.
        usual_length = _first(folder, "tokenizer_config.json").get("model_max_length", _Length, _NO_LIMIT)
        prompts = model.get("prompts", dict[str, str | None], {})
        return cls(
            max_seq_length=int(min(transformer.get("max_seq_length", _Length, usual_length), _NO_LIMIT)),
            do_lower_case=transformer.get("do_lower_case", bool, False),
            prompts={name: prompt or "" for name, prompt in prompts.items()},
            default_prompt_name=model.get("default_prompt_name", str, None),
            include_prompt=_first(folder, "*_Pooling/config.json").get("include_prompt", bool, True),
        )

    @classmethod
    def from_config(cls, config: Config) -> "SentenceSettings":
        metadata = config.metadata
        names = metadata.texts(config.key("prompt_names"), [])
        prompts = metadata.texts(config.key("prompts"), [])
        if len(names) != len(prompts):
            raise ModelFileError(f"the model has {len(prompts)} prompts, but {len(names)} names for them")
        return cls(
            max_seq_length=metadata.integer(config.key("max_seq_length"), None, low=1),
            do_lower_case=config.flag("do_lower_case", False),
            prompts=dict(zip(names, prompts)),
            default_prompt_name=metadata.text(config.key("default_prompt_name"), None),
            include_prompt=config.flag("include_prompt", True),
        )

    def metadata(self, positions: int) -> dict[str, Any]:
        """The GGUF keys.

        The length limit is always written, which distinguishes these files from those that lost it.
        """
        stated = {
            "max_seq_length": min(self.max_seq_length or positions, positions),
            "do_lower_case": self.do_lower_case,
            "include_prompt": self.include_prompt,
            "prompt_names": list(self.prompts) or None,
            "prompts": list(self.prompts.values()) or None,
            "default_prompt_name": self.default_prompt_name,
        }
        return {key: value for key, value in stated.items() if value is not None}


def published_length(file: ModelFile) -> int | None:
    """The limit of a model that is known to have one, whatever its file says."""
    signs = {file.metadata.text("general.name", "").lower().replace(" ", "-")}
    if norm := file.tensors.get("token_embd_norm.weight"):
        signs.add(hashlib.sha256(fetch(norm.data).data).hexdigest()[:16])
    return next((length for known, length in _PUBLISHED_LENGTHS.items() if signs.intersection(known)), None)


def _first(folder: Path, *patterns: str) -> JsonConfig:
    """The first of these files that the folder has, or else empty settings."""
    paths = [path for pattern in patterns for path in sorted(folder.glob(pattern))]
    return JsonConfig.read(paths[0]) if paths else JsonConfig(folder, {})
