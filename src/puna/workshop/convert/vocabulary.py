"""Describes a Hugging Face tokenizer as GGUF metadata."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from gguf import TokenType

from puna.errors import ModelFileError, UnsupportedError
from puna.models.settings import JsonConfig, Whole, read_text
from puna.text.pretokenizers import identify
from puna.workshop.convert import rwkv_vocabulary, scripted_vocabulary

_SPACE = "▁"
_BYTE = re.compile(r"<0x[0-9A-Fa-f]{2}>")
# Control tokens that published tokenizers often fail to mark as special.
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<｜.*｜>|<unused\d+>|<pad>|<mask>|<2mass>|\[@BOS@\]")
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}  # Sic.


class _AddedToken(msgspec.Struct):
    id: Whole
    content: str
    special: bool = False


class _NamedToken(msgspec.Struct):
    content: str


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


def describe_vocabulary(
    config: JsonConfig, generation: JsonConfig, size: int, kind: str | None = None
) -> dict[str, Any]:
    """The `tokenizer.` keys for the folder of `config`, padded to the `size` rows of the embedding table.

    `kind` is for a family that has its own kind of tokenizer in GGUF, which ranks by merges instead of scores.
    """
    folder = config.path.parent
    options = JsonConfig.read(folder / "tokenizer_config.json", optional=True)
    for key, value in JsonConfig.read(folder / "special_tokens_map.json", optional=True).values.items():
        if key not in options:
            options.values[key] = value
    if (folder / rwkv_vocabulary.NAME).exists():
        keys = rwkv_vocabulary.describe(folder / rwkv_vocabulary.NAME, size)
    else:
        tokenizer = _Tokenizer(_read_tokenizer(folder, options), size)
        keys = tokenizer.describe() | _special_tokens(tokenizer, options, config, generation)
        if kind:
            keys |= {"model": kind, "pre": kind, "merges": tokenizer.merge_texts()}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | chat_templates(options)


def _read_tokenizer(folder: Path, options: JsonConfig) -> JsonConfig:
    if tables := scripted_vocabulary.tables({path.name for path in folder.iterdir()}):
        return scripted_vocabulary.as_tokenizer_json(tables, options)
    return JsonConfig.read(folder / "tokenizer.json")


class _Tokenizer:
    """A tokenizer.json, as a list of tokens and their types."""

    def __init__(self, file: JsonConfig, size: int) -> None:
        self.file = file
        self.model = file.section("model")
        self.vocab = self.model.get("vocab", dict[str, Whole] | list[tuple[str, float]])
        pieces = self.vocab if isinstance(self.vocab, dict) else {text: i for i, (text, _) in enumerate(self.vocab)}
        # Gemma's text models share a tokenizer with its vision models, but have no embedding for its image token.
        added = [
            token for token in file.get("added_tokens", list[_AddedToken], []) if token.id < size or not token.special
        ]
        self.ids: dict[str, int] = pieces | {token.content: token.id for token in added}
        if (highest := max(self.ids.values(), default=0)) >= size:
            raise ModelFileError(f"{file.path} has a token {highest}, but the model has only {size} embeddings")
        self.tokens = [f"[PAD{i}]" for i in range(size)]
        self.types = [TokenType.UNUSED] * size
        for text, i in pieces.items():
            self.tokens[i] = text
            self.types[i] = TokenType.NORMAL
        for token in added:
            if token.special or _LOOKS_SPECIAL.fullmatch(token.content):
                self.tokens[token.id] = token.content
                self.types[token.id] = TokenType.CONTROL
            else:  # Matched against the raw text, before spaces are replaced.
                self.tokens[token.id] = token.content.replace(_SPACE, " ")
                self.types[token.id] = TokenType.USER_DEFINED

    def describe(self) -> dict[str, Any]:
        if isinstance(self.vocab, list):
            keys = self._unigram()
        elif "merges" in self.model:
            pieces = self.model.get("byte_fallback", bool, False) and not self.step("pre_tokenizer", "ByteLevel")
            keys = self._sentencepiece() if pieces else self._byte_level()
        elif "continuing_subword_prefix" in self.model:
            keys = self._wordpiece()
        else:
            raise UnsupportedError(f"{self.file.path} is not a BPE, WordPiece or Unigram tokenizer")
        return {"pre": "default", **keys, "tokens": self.tokens, "token_type": list(map(int, self.types))}

    def step(self, stage: str, kind: str) -> JsonConfig | None:
        """The first step of a kind in one stage of the pipeline, such as the normalizer."""
        return next((step for step in _steps(self.file.section(stage)) if step.values.get("type") == kind), None)

    def _merges(self) -> list[tuple[str, ...]]:
        merges = self.model.get("merges", list[str | tuple[str, str]])
        return [tuple(merge.split(" ")) if isinstance(merge, str) else merge for merge in merges]

    def merge_texts(self) -> list[str]:
        return list(map(" ".join, self._merges()))

    def _byte_level(self) -> dict[str, Any]:
        return {"model": "gpt2", "pre": identify(self.file.values), "merges": self.merge_texts()}

    def _sentencepiece(self) -> dict[str, Any]:
        # SentencePiece joins the pair whose result scores highest, so a score is the opposite of a merge's rank.
        joined = dict.fromkeys(map("".join, self._merges()))
        ranks = {text: rank for rank, text in enumerate(joined)}
        scores = [float(-ranks.get(text, len(ranks))) for text in self.tokens]
        self._mark_fallbacks(self.ids.get(self.model.get("unk_token", str, None)))
        return {"model": "llama", "scores": scores, "add_space_prefix": self._adds_space()}

    def _unigram(self) -> dict[str, Any]:
        self._mark_fallbacks(self.model.get("unk_id", Whole, None))
        squeezes = (replace := self.step("normalizer", "Replace")) and "Regex" in replace.section("pattern")
        keys = {
            "model": "t5",
            "scores": [score for _, score in self.vocab] + [-10000.0] * (len(self.tokens) - len(self.vocab)),
            "add_space_prefix": self._adds_space(),
            "remove_extra_whitespaces": bool(squeezes or self.step("pre_tokenizer", "WhitespaceSplit")),
        }
        precompiled = self.step("normalizer", "Precompiled")
        if precompiled and (charsmap := precompiled.get("precompiled_charsmap", bytes, b"")):
            keys["precompiled_charsmap"] = charsmap
        return keys

    def _wordpiece(self) -> dict[str, Any]:
        # GGUF marks the pieces that start a word, where WordPiece marks those that continue one.
        prefix = self.model.get("continuing_subword_prefix", str)
        for i, text in enumerate(self.tokens):
            if self.types[i] == TokenType.NORMAL:
                self.tokens[i] = text.removeprefix(prefix) if text.startswith(prefix) else _SPACE + text
        normalizer = self.step("normalizer", "BertNormalizer")
        if normalizer is None:
            raise UnsupportedError(f"{self.file.path} is a WordPiece tokenizer without BERT's normalizer")
        lowercase = normalizer.get("lowercase", bool, True)
        strip = normalizer.get("strip_accents", bool, lowercase)
        return {"model": "bert", "normalizer.lowercase": lowercase, "normalizer.strip_accents": strip}

    def _mark_fallbacks(self, unknown: int | None) -> None:
        for i, text in enumerate(self.tokens):
            if i == unknown:
                self.types[i] = TokenType.UNKNOWN
            elif _BYTE.fullmatch(text):
                self.types[i] = TokenType.BYTE

    def _adds_space(self) -> bool:
        if self.step("normalizer", "Prepend"):
            return True
        step = self.step("pre_tokenizer", "Metaspace")
        return bool(step and step.get("add_prefix_space", bool, True) and step.values.get("prepend_scheme") != "never")

    def frame(self) -> tuple[str | None, str | None]:
        """The tokens that the tokenizer puts before and after a text."""
        if template := self.step("post_processor", "TemplateProcessing"):
            pieces = [JsonConfig(self.file.path, piece) for piece in template.get("single", list[dict[str, Any]])]
            names = [piece.section("SpecialToken").get("id", str, None) for piece in pieces] or [None]
            return names[0], names[-1]
        if step := self.step("post_processor", "BertProcessing") or self.step("post_processor", "RobertaProcessing"):
            return step.get("cls", tuple[str, int])[0], step.get("sep", tuple[str, int])[0]
        return None, None


def _steps(stage: JsonConfig) -> Iterator[JsonConfig]:
    yield stage
    for key in ("normalizers", "pretokenizers", "processors"):
        for step in stage.get(key, list[dict[str, Any]], []):
            yield from _steps(JsonConfig(stage.path, step))


def _special_tokens(
    tokenizer: _Tokenizer, options: JsonConfig, config: JsonConfig, generation: JsonConfig
) -> dict[str, Any]:
    def candidates(role: str, framing: str | None = None) -> list[int]:
        """Every token that some file gives this role, the most trusted first."""
        named = options.get(f"{role}_token", str | _NamedToken, None)
        texts = [framing, named.content if isinstance(named, _NamedToken) else named]
        ids = [tokenizer.ids[text] for text in texts if text in tokenizer.ids]
        for file in (config, generation):
            stated = file.get(f"{role}_token_id", int | list[int], [])
            ids += stated if isinstance(stated, list) else [stated]
        # Configs often carry a placeholder such as -1 for a token that the model lacks.
        return [i for i in dict.fromkeys(ids) if 0 <= i < len(tokenizer.tokens)]

    first, last = tokenizer.frame()
    ids = {role: candidates(role) for role in _ROLES} | {
        "bos": candidates("bos", first),
        "eos": candidates("eos", last),
    }
    keys: dict[str, Any] = {f"{_ROLES[role]}_token_id": found[0] for role, found in ids.items() if found}
    keys |= dict(zip(("eot_token_id", "eom_token_id"), ids["eos"][1:]))
    if len(ids["eos"]) > 3:
        keys["eos_token_ids"] = ids["eos"]  # Ollama's key for the whole list.
    if suppressed := [i for i in generation.get("suppress_tokens", list[Whole], []) if i < len(tokenizer.tokens)]:
        keys["suppress_tokens"] = suppressed
    for role, framing in (("bos", first), ("eos", last)):
        keys[f"add_{role}_token"] = bool(ids[role]) and options.get(f"add_{role}_token", bool, framing is not None)
    return keys


def chat_templates(options: JsonConfig) -> dict[str, Any]:
    folder = options.path.parent
    source = options if "chat_template" in options else JsonConfig.read(folder / "chat_template.json", optional=True)
    stated = source.get("chat_template", str | list[_NamedTemplate], [])
    templates = {"default": stated} if isinstance(stated, str) else {entry.name: entry.template for entry in stated}
    if (path := folder / "chat_template.jinja").exists():
        templates["default"] = read_text(path)
    templates |= {path.stem: read_text(path) for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}

    keys: dict[str, Any] = {"tokenizer.chat_template": templates.pop("default")} if "default" in templates else {}
    named = {re.sub(r"\W", "_", name, flags=re.ASCII): text for name, text in templates.items()}
    if named:
        keys["tokenizer.chat_templates"] = list(named)
    return keys | {f"tokenizer.chat_template.{name}": text for name, text in named.items()}
