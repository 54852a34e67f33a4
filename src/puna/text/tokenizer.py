"""A model's tokenizer, built from its GGUF metadata."""

import re
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property

import numpy as np

from puna import quota
from puna.errors import RequestError
from puna.gguf import Metadata
from puna.text.chunks import CHUNK_LENGTH, TextChunk, text_chunks
from puna.text.encoder import TextEncoder
from puna.text.rwkv import LongestMatch, unescape
from puna.text.specials import Part, SpecialFinder
from puna.text.tokenizer_specs import SPACE, read_spec
from puna.text.vocabulary import PREFIX, TokenType

# Byte-level vocabularies write a printable Latin-1 byte as itself, and number the others from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): bytes([byte]) for byte in _PRINTABLE} | {
    chr(0x100 + number): bytes([byte]) for number, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BATCH_PARTS = 4096
_SCRATCH_BYTES = 256  # the library's peak memory for each character
_ID_BYTES = 48  # the memory of a token id in a list


class Tokenizer:
    """Turns text into token ids and back. Threads can share one."""

    def __init__(self, metadata: Metadata, *, compiled: bool = True) -> None:
        self._spec = spec = read_spec(metadata)
        if compiled:
            self.compile()
        self.vocabulary = vocabulary = spec.vocabulary
        self.size = len(vocabulary.tokens)
        self.bos = vocabulary.roles.get("bos")
        self.eos = vocabulary.roles.get("eos")
        self.add_bos = spec.add_bos and self.bos is not None
        self.add_eos = spec.add_eos and self.eos is not None
        self.end_tokens = vocabulary.end_tokens
        self.leading_space = spec.leading_space
        self.opening = [vocabulary.roles["bos"]] if self.add_bos else []
        self.closing = [vocabulary.roles["eos"]] if self.add_eos else []
        separator = vocabulary.roles.get("seperator")  # sic
        separates = spec.segment_types == 1 and metadata.flag(PREFIX + "add_sep_token", True)
        self._separator = [separator] if separates and separator is not None else []
        self._segment_types = metadata.integer(PREFIX + "token_type_count", spec.segment_types, low=0)
        # GGUF has no field for tokens that strip the white space after them (rstrip), as most of Phi-3's special ones
        # do.
        self._rstrip_tokens: set[int] = set()
        if re.search("phi[- ]?3", metadata.text("general.name", "").lower()):
            specials = vocabulary.reserved | vocabulary.phrases
            self._rstrip_tokens = {specials[text] for text in specials.keys() - {"<unk>", "<s>", "<|endoftext|>"}}

    def compile(self) -> None:
        """The slow part of making a tokenizer, which another thread may do. Only tokenizing needs it."""
        spec = self._spec
        self._encoder = LongestMatch(spec.vocabulary) if spec.rwkv else TextEncoder(spec.description)
        spec.description.clear()  # it is large, and the library has its own copy

    def tokenize(self, text: str, *, add_special: bool = False, parse_special: bool = False) -> list[int]:
        """The ids of a text.

        `add_special` adds the BOS and EOS tokens that the model expects. `parse_special` lets the text spell control
        tokens.
        """
        return self.tokenize_many([text], add_special=add_special, parse_special=parse_special)[0]

    def tokenize_many(
        self, texts: Iterable[str], *, add_special: bool = False, parse_special: bool = False
    ) -> list[list[int]]:
        """The ids of each text, as `tokenize` gives them."""
        rows = self._encode([self._parts(text, parse_special) for text in texts], double_space=True)
        return [self.opening + row + self.closing for row in rows] if add_special else rows

    def tokenize_lazily(self, texts: Iterable[str], *, parse_special: bool = False) -> Iterator[list[int]]:
        """The ids of one text after another, some thousands at a time. Only as much is tokenized as is taken."""
        rows = (self._parts(text, parse_special) for text in texts)
        for batch in self._encoded_batches(rows, double_space=True):
            yield [id_ for _, ids in batch for id_ in ids]

    def tokenize_pair(self, first: str, second: str) -> tuple[list[int], list[int]]:
        """The ids of two texts as a cross-encoder reads them, and the segment type of each id."""
        head, tail = self.tokenize_many([first, second])
        head = self.opening + head + self.closing
        tail = self._separator + tail + self.closing
        return head + tail, [0] * len(head) + [int(self._segment_types > 1)] * len(tail)

    def tokenize_parts(self, parts: Iterable[Part]) -> list[int]:
        """The ids of a prompt whose control tokens and markers are given as ids. Its texts can spell neither."""
        split = (piece for part in parts for piece in (self._phrases.split(part) if isinstance(part, str) else [part]))
        # Chat templates often write the space that SentencePiece would add, and then mean only one.
        return self._encode([self._strip_after_specials(split)], double_space=False)[0]

    def detokenize(self, ids: Iterable[int], *, special: bool = False) -> str:
        """The text of some ids, with control tokens if `special`. Bytes that are not UTF-8 become U+FFFD."""
        if not np.iterable(ids):
            raise RequestError(f"only a list of token ids can be detokenized, not {type(ids).__name__}")
        data = b"".join([self.piece(token, special=special) for token in ids])
        return (data.removeprefix(b" ") if self.leading_space else data).decode(errors="replace")

    def piece(self, token: int, *, special: bool = True) -> bytes:
        """The bytes of one token, which may be part of a character. A control token has none unless `special`."""
        if isinstance(token, bool) or not isinstance(token, int | np.integer) or not 0 <= token < self.size:
            raise RequestError(f"{reprlib.repr(token)} is not a token id; this model's are 0 to {self.size - 1}")
        text = self.vocabulary.tokens[token]
        kind = self.vocabulary.kinds.item(token)
        if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.UNUSED):
            return text.encode() if special else b""
        if self._spec.rwkv:
            return unescape(text)
        if kind == TokenType.USER_DEFINED and self._spec.byte_level:
            return text.encode()
        if kind == TokenType.BYTE and (byte := _BYTE_TOKEN.fullmatch(text)):
            return bytes.fromhex(byte[1])
        if self._spec.byte_level:
            return b"".join([_BYTE_OF.get(character) or character.encode() for character in text])
        return text.replace(SPACE, " ").encode()

    def _parts(self, text: str, parse_special: bool) -> Iterator[Part]:
        finder = self._all_specials if parse_special else self._user_defined
        return self._strip_after_specials(finder.split(_checked(text)))

    def _strip_after_specials(self, parts: Iterable[Part]) -> Iterator[Part]:
        previous: Part = ""
        for part in parts:
            kept = part.lstrip() if isinstance(part, str) and previous in self._rstrip_tokens else part
            if kept != "":
                yield kept
            previous = part

    def _encode(self, rows: list[Iterator[Part]], *, double_space: bool) -> list[list[int]]:
        found: list[list[int]] = [[] for _ in rows]
        with ExitStack() as memory:
            for batch in self._encoded_batches(rows, double_space=double_space):
                memory.enter_context(quota.borrowed(_ID_BYTES * sum(len(ids) for _, ids in batch)))
                for row, ids in batch:
                    found[row] += ids
                quota.current.get().check_tokens(len(found[row]))
        return found

    def _encoded_batches(
        self, rows: Iterable[Iterator[Part]], *, double_space: bool
    ) -> Iterator[list[tuple[int, list[int]]]]:
        """The ids of each chunk or special token, with the number of its row. A batch takes bounded memory."""
        batch: list[tuple[int, TextChunk | int]] = []
        length = 0
        for row, parts in enumerate(rows):
            for part in self._chunks(parts, double_space):
                batch.append((row, part))
                length += len(part.text) if isinstance(part, TextChunk) else 0
                if length >= CHUNK_LENGTH or len(batch) >= _BATCH_PARTS:
                    yield self._encode_batch(batch, length)
                    batch = []
                    length = 0
        if batch:
            yield self._encode_batch(batch, length)

    def _chunks(self, parts: Iterator[Part], double_space: bool) -> Iterator[TextChunk | int]:
        for part in parts:
            if not isinstance(part, str):
                yield part
            elif self._spec.prepend_space:
                yield from text_chunks(" " + (part if double_space else part.removeprefix(" ")), self._encoder.encode)
            else:
                yield from text_chunks(part, self._encoder.encode)

    def _encode_batch(self, batch: list[tuple[int, TextChunk | int]], length: int) -> list[tuple[int, list[int]]]:
        with quota.borrowed(_SCRATCH_BYTES * length):
            encoded = iter(self._encoder.encode([part.text for _, part in batch if isinstance(part, TextChunk)]))
        return [(row, next(encoded)[part.repeated :] if isinstance(part, TextChunk) else [part]) for row, part in batch]

    @cached_property
    def reserved(self) -> SpecialFinder:
        """Finds the tokens that `tokenize_parts` takes only as ids."""
        return SpecialFinder(self.vocabulary.reserved)

    @cached_property
    def _phrases(self) -> SpecialFinder:
        return SpecialFinder(self.vocabulary.phrases)

    @cached_property
    def _user_defined(self) -> SpecialFinder:
        return SpecialFinder(self.vocabulary.phrases | self.vocabulary.markers)

    @cached_property
    def _all_specials(self) -> SpecialFinder:
        return SpecialFinder(self.vocabulary.phrases | self.vocabulary.reserved)


def _checked(text: object) -> str:
    if not isinstance(text, str):
        raise RequestError(f"only text can be tokenized, not {type(text).__name__}")
    return text
