"""From what is to be embedded or ranked to the tokens and images that the model reads."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from puna.api.images import ANY_IMAGE, Attached
from puna.api.prompts import Prompts
from puna.engine.messages import Encode, Text
from puna.engine.options import check_ids, checked
from puna.errors import RequestError
from puna.nn import Task
from puna.nn.batch import Framing
from puna.text.specials import joined

Item = str | Mapping[str, Any]  # a text, or any of "text", "image" (one or a list) and "instruction"

MOST_IMAGE_TOKENS = 1 << 18  # in one call, whose images are all in memory together
_BARE = Framing("{text}")
_FIELD = re.compile(r"(\{(?:text|query|document|instruction)\})")


class _Words(msgspec.Struct, forbid_unknown_fields=True):
    text: str = ""
    instruction: str | None = None


class _Content(NamedTuple):
    text: str
    instruction: str | None
    images: Attached


class Encoder:
    def __init__(self, prompts: Prompts) -> None:
        self._prompts, self._tokenizer, self._framing = prompts, prompts.tokenizer, prompts.framing

    def embedding(self, texts: object, pooling: str | None, dimensions: int | None) -> Encode:
        prompts = self._prompts
        prompts.require(Task.EMBED)
        if dimensions is not None and not 0 < checked(dimensions, int, "dimensions") <= prompts.width:
            raise RequestError(f"dimensions must be from 1 to this model's {prompts.width}, not {dimensions}")
        if pooling is not None and checked(pooling, str, "pooling") not in ("mean", "cls", "last", "none"):
            raise RequestError(f"the pooling {pooling!r} is unknown; use mean, cls, last or none")
        read = self.texts([texts] if isinstance(texts, str | Mapping) else texts)
        for i, text in enumerate(read):
            check_ids(prompts.fitting(text.tokens, f"text {i}"), self._tokenizer.size, f"text {i}")
        return Encode([text.tokens for text in read], pooling or prompts.pooling, None, [text.insets for text in read])

    def texts(self, given: object) -> list[Text]:
        """Token ids are taken as they are."""
        items = _listed(given, list[str | list[int]], "texts")
        bare = {i: item for i, item in enumerate(items) if isinstance(item, str) and not self._framing}
        ready = dict(zip(bare, self._tokenizer.tokenize_many(bare.values(), add_special=True)))
        ready |= {i: item for i, item in enumerate(items) if isinstance(item, list)}
        contents = self._contents({f"texts[{i}]": item for i, item in enumerate(items) if i not in ready})
        return [Text(ready[i]) if i in ready else self._to_embed(next(contents)) for i in range(len(items))]

    def _to_embed(self, content: _Content) -> Text:
        return self._framed({"{text}": content}, content.instruction, self._tokenizer.opening, self._tokenizer.closing)

    @cached_property
    def closing(self) -> int:
        """How many tokens follow every text that is embedded."""
        after = (self._framing or _BARE).prompt.rpartition("{text}")[2]
        return len(self._tokenizer.tokenize(after, parse_special=True)) + self._tokenizer.add_eos

    def ranking(self, query: object, documents: object) -> Encode:
        self._prompts.require(Task.RERANK)
        pairs = list(self.pairs(query, documents))
        ids = [self._prompts.fitting(t.tokens, f"document {i}, with the query,") for i, (t, _) in enumerate(pairs)]
        return Encode(ids, self._prompts.pooling, [kinds for _, kinds in pairs], [text.insets for text, _ in pairs])

    def pairs(self, query: object, documents: object) -> Iterator[tuple[Text, list[int]]]:
        """What a reranker reads for each document, and the segment of each token."""
        items = {"query": query if isinstance(query, Mapping) else checked(query, str, "query")}
        items |= {f"documents[{i}]": item for i, item in enumerate(_listed(documents, list[str], "documents"))}
        asked, *others = self._contents(items)
        for document in others:
            if document.instruction is not None:
                raise RequestError("an instruction goes with the query, not with a document")
            if self._framing:
                text = self._framed({"{query}": asked, "{document}": document}, asked.instruction, [], [])
                yield text, [0] * len(text.tokens)
            elif asked.images.parts or document.images.parts:
                raise RequestError("this reranker has no prompt with a place for images; use one made for them")
            else:
                ids, segments = self._tokenizer.tokenize_pair(asked.text, document.text)
                yield Text(ids), segments

    def _contents(self, items: Mapping[str, Item]) -> Iterator[_Content]:
        tokens = 0
        for what, item in items.items():
            content = _Content(item, None, Attached()) if isinstance(item, str) else self._content(item, what)
            if (tokens := tokens + sum(slots.length for slots, _, _ in content.images.runs)) > MOST_IMAGE_TOKENS:
                raise RequestError(f"the images take more than {MOST_IMAGE_TOKENS} tokens in all; give fewer at once")
            yield content

    def _content(self, item: Mapping[str, Any], what: str) -> _Content:
        words = checked({key: x for key, x in item.items() if key != "image" and x is not None}, _Words, what)
        if words.instruction is not None and not (self._framing and self._framing.instruction):
            raise RequestError(f"{what} has an instruction, but this model has no place for one; put it in the text")
        given = item.get("image")
        each = given if isinstance(given, list | tuple) else [] if given is None else [given]
        if not each and item.get("text") is None:
            raise RequestError(f"{what} has neither a text nor an image")
        images = {f"{what}.image[{i}]": image for i, image in enumerate(each)}
        return _Content(words.text, words.instruction, self._prompts.images.attach(images)[1] if each else Attached())

    def _framed(
        self, contents: Mapping[str, _Content], instruction: str | None, opening: list[int], closing: list[int]
    ) -> Text:
        """The prompt is cut first, so that no text spells a control token."""
        framing, attached = self._framing or _BARE, Attached()
        fields: dict[str, list[str | int]] = {"{instruction}": [instruction or framing.instruction or ""]}
        for name, content in contents.items():
            fields[name] = self._illustrated(content.text, attached.extend(content.images))
        parts = [part for piece in _FIELD.split(framing.prompt) for part in fields.get(piece) or self._split(piece)]
        ids = self._tokenizer.tokenize_parts(joined(parts))
        tokens, insets = attached.placed(opening + ids + closing, self._tokenizer)
        return Text(tokens, insets=insets)

    def _illustrated(self, text: str, images: list[list[str | int]]) -> list[str | int]:
        """The images go at the text's placeholders, or else before it."""
        first, *rest = text.split(ANY_IMAGE) if images and ANY_IMAGE in text else [""] * len(images) + [text]
        if len(rest) != len(images):
            raise RequestError(f"a text has {len(rest)} of {ANY_IMAGE}, but there are {len(images)} images")
        parts: list[str | int] = [first]
        for image, after in zip(images, rest):
            parts += [*(piece for part in image for piece in self._split(part)), after]
        return parts

    def _split(self, part: str | int) -> Sequence[str | int]:
        return list(self._tokenizer.reserved.split(part)) if isinstance(part, str) else [part]


def _listed(given: object, kind: Any, what: str) -> list[Any]:
    """A list of this kind, in which mappings are welcome too. They are checked later, since they may hold images."""
    own = {i: x for i, x in enumerate(given) if isinstance(x, Mapping)} if isinstance(given, list | tuple) else {}
    if own and isinstance(given, list | tuple):
        given = ["" if i in own else item for i, item in enumerate(given)]
    return [own.get(i, item) for i, item in enumerate(checked(given, kind, what))]
