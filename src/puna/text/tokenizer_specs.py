"""Describes each GGUF tokenizer model (BPE, SentencePiece, WordPiece, Unigram) as JSON for the tokenizers library.

A description encodes plain text only. It never gives a control token or a marker, however the text is spelled.
"""

import base64
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from puna.errors import UnsupportedError
from puna.gguf import Metadata
from puna.text.charsmap import check_charsmap
from puna.text.pretokenizers import PRETOKENIZERS, Pretokenizer, recognize
from puna.text.vocabulary import PREFIX, TokenType, Vocabulary, damaged

SPACE = "▁"

Json = dict[str, Any]


@dataclass(frozen=True)
class TokenizerSpec:
    vocabulary: Vocabulary
    description: Json
    add_bos: bool
    add_eos: bool
    byte_level: bool = False  # a token has one character for each byte, rather than text with SPACE for a space
    leading_space: bool = False  # the first token of a text decodes with a space that the text did not have
    prepend_space: bool = False  # the caller must add that space, as the description does not
    segment_types: int = 1
    rwkv: bool = False  # it has no description, and `text.rwkv` reads its tokens


def read_spec(metadata: Metadata) -> TokenizerSpec:
    name = metadata.text(PREFIX + "model")
    if name not in _READERS:
        raise UnsupportedError(f"the model's tokenizer is of the kind {name[:80]!r}; puna has {', '.join(_READERS)}")
    return _READERS[name](metadata)


def _gpt2(metadata: Metadata) -> TokenizerSpec:
    name = metadata.text(PREFIX + "pre", "")
    if name in ("", "default"):  # files from before May 2024 name none, and Ollama's converter knows few
        name = recognize(metadata.texts(PREFIX + "tokens")) or name
    if not name:
        logging.getLogger("puna").warning(
            "the model does not name its pre-tokenizer (%spre), so its results may be poor; convert it again", PREFIX
        )
        name = "default"
    if name not in PRETOKENIZERS:
        raise UnsupportedError(f"the model's pre-tokenizer, {name[:80]!r}, is unknown; a newer puna may have it")
    return _bpe(metadata, PRETOKENIZERS[name])


def _gemma4(metadata: Metadata) -> TokenizerSpec:
    """Many files say that Gemma 4 adds no BOS token, but without one it writes nonsense."""
    return replace(_bpe(metadata, PRETOKENIZERS["gemma4"]), add_bos=True)


def _whitespace(metadata: Metadata) -> TokenizerSpec:
    """BPE on the characters of each word, with the white space between words dropped."""
    vocabulary = Vocabulary(metadata, {})
    normalizers: list[Json] = [{"type": "Lowercase"}] * metadata.flag(PREFIX + "normalizer.lowercase", False)
    description = _description("BPE", _merging(metadata, vocabulary), normalizers, [{"type": "WhitespaceSplit"}])
    return TokenizerSpec(vocabulary, description, *_ends(metadata, False, False))


def _bpe(metadata: Metadata, words: Pretokenizer) -> TokenizerSpec:
    vocabulary = Vocabulary(metadata, {})
    steps = [_split({"Regex": pattern}, "Isolated") for pattern in words.linear_patterns()]
    if words.byte_level:
        steps.append({"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False})
    model = {
        **_merging(metadata, vocabulary),
        "ignore_merges": words.whole_words,
        "byte_fallback": not words.byte_level,
    }
    description = _description("BPE", model, [] if words.byte_level else [_ESCAPE_SPACES], steps)
    return TokenizerSpec(vocabulary, description, *_ends(metadata, words.add_bos, False), byte_level=words.byte_level)


def _merging(metadata: Metadata, vocabulary: Vocabulary) -> Json:
    ids = _plain_ids(vocabulary)
    merges = metadata.texts(PREFIX + "merges")
    if _can_spell(merges, vocabulary.ids.keys() - ids.keys()):
        merges = [merge for merge in merges if all(text in ids for text in (*merge.split(" "), merge.replace(" ", "")))]
    return {"vocab": ids, "merges": merges}


def _can_spell(merges: list[str], texts: set[str]) -> bool:
    """Whether a merge makes or uses one of these texts. It is rare, and finding out is quicker than filtering."""
    halves = {f"{text[:cut]} {text[cut:]}" for text in texts for cut in range(1, len(text))}
    return not halves.isdisjoint(merges) or any(len(text) == 1 for text in texts)


def _sentencepiece(metadata: Metadata) -> TokenizerSpec:
    vocabulary = Vocabulary(metadata, {"unknown": 0, "bos": 1, "eos": 2})
    ids = _plain_ids(vocabulary)
    # SentencePiece joins any two neighbours that make a token, the best-scoring first: a BPE with all such merges.
    order = np.arange(len(vocabulary.tokens))
    numbered = np.array_equal(vocabulary.scores, order)  # Ollama gives ids as scores if it has only a tokenizer.json
    ranked = (order if numbered else np.argsort(-vocabulary.scores, kind="stable")).tolist()
    merges = [
        (text[:cut], text[cut:])
        for text in map(vocabulary.tokens.__getitem__, ranked)
        if text in ids
        for cut in range(1, len(text))
        if text[:cut] in ids and text[cut:] in ids
    ]
    model = {"merges": merges, "byte_fallback": True, "fuse_unk": True} | _with_unknown(ids, vocabulary)
    # No Gemma adds a space, but Ollama's files and early GGUF files do not say so.
    space = metadata.flag(PREFIX + "add_space_prefix", vocabulary.tokens[:3] != ["<pad>", "<eos>", "<bos>"])
    description = _description("BPE", model, [_ESCAPE_SPACES], [])
    return TokenizerSpec(
        vocabulary, description, *_ends(metadata, True, False), leading_space=space, prepend_space=space
    )


def _wordpiece(metadata: Metadata) -> TokenizerSpec:
    vocabulary = Vocabulary(metadata, {"unknown": 100, "bos": 101, "seperator": 102})  # sic
    roles = vocabulary.roles
    roles |= {new: roles[old] for new, old in (("bos", "cls"), ("eos", "seperator")) if old in roles}
    # GGUF marks the start of a word where WordPiece marks its continuation.
    ids = {text[1:] if text[:1] == SPACE else "##" + text: token for text, token in _plain_ids(vocabulary).items()}
    model = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100} | _with_unknown(ids, vocabulary)
    lowercase = metadata.flag(PREFIX + "normalizer.lowercase", True)
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": True,
        "strip_accents": metadata.flag(PREFIX + "normalizer.strip_accents", lowercase),
        "lowercase": lowercase,
    }
    description = _description("WordPiece", model, [normalizer], [{"type": "BertPreTokenizer"}])
    return TokenizerSpec(vocabulary, description, add_bos=True, add_eos=True, leading_space=True, segment_types=2)


def _unigram(metadata: Metadata) -> TokenizerSpec:
    vocabulary = Vocabulary(metadata, {"eos": 1, "unknown": 2})
    normalizers: list[Json] = []
    charsmap = metadata.integers(PREFIX + "precompiled_charsmap", None, low=-128, high=255)
    if charsmap is not None and charsmap.size:
        data = charsmap.astype(np.uint8).tobytes()
        check_charsmap(data)
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": base64.b64encode(data).decode()})
    if metadata.flag(PREFIX + "remove_extra_whitespaces", False):
        normalizers += [_replace({"Regex": " {2,}"}, " "), _replace({"Regex": r"\A | \z"}, "")]
    space = metadata.flag(PREFIX + "add_space_prefix", False)
    if space:
        normalizers.append({"type": "Prepend", "prepend": SPACE})
    # Ids are list positions here, so a token is made unreachable by a name with a space, which no escaped text has.
    normal = vocabulary.of_kind(TokenType.NORMAL)
    texts = [text if normal.get(text) == token else f" {token}" for token, text in enumerate(vocabulary.tokens)]
    model = {"vocab": list(zip(texts, vocabulary.scores.tolist())), "unk_id": _unknown(vocabulary)}
    words = _split({"String": SPACE}, "MergedWithNext")
    description = _description("Unigram", model, [*normalizers, _ESCAPE_SPACES], [words])
    return TokenizerSpec(vocabulary, description, *_ends(metadata, False, True), leading_space=space)


def _rwkv(metadata: Metadata) -> TokenizerSpec:
    return TokenizerSpec(Vocabulary(metadata, {}), {}, *_ends(metadata, False, False), rwkv=True)


def _plain_ids(vocabulary: Vocabulary) -> dict[str, int]:
    ids = vocabulary.ids.copy()
    for text in ("", *vocabulary.controls, *vocabulary.markers):
        ids.pop(text, None)
    return ids


def _unknown(vocabulary: Vocabulary) -> int:
    if "unknown" not in vocabulary.roles:
        raise damaged("it has no token for unknown text")
    return vocabulary.roles["unknown"]


def _with_unknown(ids: dict[str, int], vocabulary: Vocabulary) -> Json:
    """A model's vocabulary and unknown token. The latter's name has a space, so that no word can spell it."""
    token = _unknown(vocabulary)
    name = next((text for text, other in ids.items() if other == token), " unknown")
    return {"vocab": ids | {name: token}, "unk_token": name}


def _ends(metadata: Metadata, add_bos: bool, add_eos: bool) -> tuple[bool, bool]:
    return metadata.flag(PREFIX + "add_bos_token", add_bos), metadata.flag(PREFIX + "add_eos_token", add_eos)


def _description(kind: str, model: Json, normalizers: list[Json], pretokenizers: list[Json]) -> Json:
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Sequence", "normalizers": normalizers} if normalizers else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pretokenizers} if pretokenizers else None,
        "model": {"type": kind, **model},
    }


def _split(pattern: Json, behavior: str) -> Json:
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": False}


def _replace(pattern: Json, content: str) -> Json:
    return {"type": "Replace", "pattern": pattern, "content": content}


_ESCAPE_SPACES = _replace({"String": " "}, SPACE)
_READERS: dict[str, Callable[[Metadata], TokenizerSpec]] = {
    "gpt2": _gpt2,
    "gemma4": _gemma4,
    "whitespace": _whitespace,
    "llama": _sentencepiece,
    "bert": _wordpiece,
    "t5": _unigram,
    "rwkv": _rwkv,
}
