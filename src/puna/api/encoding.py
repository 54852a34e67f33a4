"""From what is to be embedded or ranked to the tokens and images that the model reads."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, TypedDict

import msgspec
import numpy as np
from numpy.typing import NDArray

from puna.api.images import ANY_IMAGE, Attached
from puna.api.prompts import Prompts
from puna.api.truncation import Truncation, longest_first, reported, require_room, without_end
from puna.engine.messages import Encode, Rows, TokenizedPrompt
from puna.errors import RequestError
from puna.models.sentence_settings import SentenceSettings
from puna.nn import Task
from puna.nn.batch import Framing
from puna.text.specials import joined
from puna.validation import check_ids, checked, refuse_unknown

Floats = NDArray[np.float32]
Item = str | Mapping[str, Any]  # a text, or any of "text", "image" (one or a list) and "instruction"

_Pair = tuple[TokenizedPrompt, list[int]]  # a query and a document, and the segment of each token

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


class InputKeywords(TypedDict, total=False):
    """The keywords that `embed` and `rerank` share. `Model.embed` describes them."""

    truncate: bool
    max_length: int | None
    prompt: str | None
    prompt_name: str | None
    counts: bool


class EmbedKeywords(InputKeywords, total=False):
    normalize: bool
    dimensions: int | None


class RerankKeywords(InputKeywords, total=False):
    max_document_length: int | None


class Inputs(NamedTuple):
    """One call's texts, ready for the engine."""

    request: Encode
    truncation: Truncation
    pooling: str = "none"  # what is left to do here, where a prompt's tokens are not to be pooled
    unpooled: Sequence[int] = ()  # how many first tokens of each text that leaves out

    def pooled(self, rows: Rows) -> Rows:
        if self.pooling == "none":
            return rows
        kept = rows.values[self.unpooled[rows.index] :]
        return Rows(rows.index, {"cls": kept[:1], "last": kept[-1:]}.get(self.pooling, kept).mean(0))


class Encoder:
    """`limit` is the most tokens in a text, unless a call states a `max_length`."""

    def __init__(self, prompts: Prompts, sentences: SentenceSettings, limit: int) -> None:
        self._prompts = prompts
        self._tokenizer = prompts.tokenizer
        self._framing = prompts.framing
        self._sentences = sentences
        self._limit = limit

    def embedding(self, texts: object, pooling: str | None, options: EmbedKeywords) -> Inputs:
        refuse_unknown(options, EmbedKeywords.__annotations__, "option")
        dimensions = options.get("dimensions")
        prompts = self._prompts
        prompts.require(Task.EMBED)
        if dimensions is not None and not 0 < checked(dimensions, int, "dimensions") <= prompts.width:
            raise RequestError(f"dimensions must be from 1 to this model's {prompts.width}, not {dimensions}")
        if pooling is not None and checked(pooling, str, "pooling") not in ("mean", "cls", "last", "none"):
            raise RequestError(f"the pooling {pooling!r} is unknown; use mean, cls, last or none")
        items = _listed([texts] if isinstance(texts, str | Mapping) else texts, list[str | list[int]], "texts")
        prompt = self.prompt(options)
        truncation = self._truncation(options)
        read = [self._fitted(i, text, prompt, truncation) for i, text in enumerate(self._texts(items, prompt))]
        request = Encode([x.tokens for x in read], pooling or prompts.pooling, None, [x.placeholders for x in read])
        if not (unpooled := self._unpooled(prompt)):
            return Inputs(request, truncation)
        # Token ids get no prompt, and the last token is pooled even if the text is empty.
        skipped = [0 if isinstance(x, list) else min(unpooled, len(text.tokens) - 1) for x, text in zip(items, read)]
        return Inputs(replace(request, pooling="none"), truncation, request.pooling, skipped)

    def text(self, item: object, prompt: str) -> TokenizedPrompt:
        return self._texts(_listed([item], list[str | list[int]], "texts"), prompt)[0]

    def prompt(self, options: InputKeywords) -> str:
        """What goes before each text, or is the instruction of a model that has a place for one."""
        given = options.get("prompt")
        named = self._sentences.named_prompts
        name = checked([options.get("prompt_name")], list[str | None], "prompt_name")[0]
        if given is not None and name is not None:
            raise RequestError("give prompt or prompt_name, not both")
        if name is not None and name not in named:
            raise RequestError(f"the model has no prompt called {name[:80]!r}; it has {', '.join(named)[:400]}")
        if self._framing and not self._framing.instruction:
            if given:
                raise RequestError("this model has a fixed prompt of its own; leave out prompt")
            return ""
        if given is not None:
            return str(checked(given, str, "prompt"))
        name = self._sentences.default_prompt_name if name is None else name
        return "" if name is None else named[name]

    def _truncation(self, options: InputKeywords) -> Truncation:
        most = self._prompts.context
        asked = options.get("max_length")
        limit = self._limit if asked is None else checked(asked, int, "max_length")
        if not 0 < limit <= most:
            raise RequestError(f"max_length must be from 1 to the {most} that the model was loaded for, not {limit}")
        return Truncation(limit, checked(options.get("truncate", False), bool, "truncate"))

    def _texts(self, items: list[Any], prompt: str) -> list[TokenizedPrompt]:
        """Token ids are taken as they are."""
        bare = {i: self._prepared(x, prompt) for i, x in enumerate(items) if isinstance(x, str) and not self._framing}
        ready = dict(zip(bare, self._tokenizer.tokenize_many(bare.values(), add_special=True)))
        ready |= {i: item for i, item in enumerate(items) if isinstance(item, list)}
        contents = self._contents({f"texts[{i}]": item for i, item in enumerate(items) if i not in ready})
        return [
            TokenizedPrompt(ready[i]) if i in ready else self._to_embed(next(contents), prompt)
            for i in range(len(items))
        ]

    def _prepared(self, text: str, prompt: str = "") -> str:
        """The tokenizers library lowers each letter by itself, so it writes no final sigma."""
        return (prompt + text).replace("Σ", "σ").lower() if self._sentences.do_lower_case else prompt + text

    def _to_embed(self, content: _Content, prompt: str) -> TokenizedPrompt:
        content = content._replace(text=self._prepared(content.text, "" if self._framing else prompt))
        instruction = content.instruction or prompt
        return self._framed({"{text}": content}, instruction, self._tokenizer.opening, self._tokenizer.closing)

    def _unpooled(self, prompt: str) -> int:
        """How many first tokens of a text are left out of its vector."""
        if self._sentences.include_prompt or self._framing or not prompt:
            return 0
        return len(self.text("", prompt).tokens) - self.closing

    def _fitted(self, index: int, text: TokenizedPrompt, prompt: str, truncation: Truncation) -> TokenizedPrompt:
        what = f"text {index}"
        whole = len(text.tokens)
        check_ids(text.tokens, self._tokenizer.size, what)
        truncation.check(whole, what)
        if whole > truncation.limit:
            text = self._without_end(text, len(self.text("", prompt).tokens), truncation.limit, what)
        truncation.count(index, whole, len(self._prompts.fitting(text.tokens, what)))
        return text

    def _without_end(self, text: TokenizedPrompt, frame: int, length: int, what: str) -> TokenizedPrompt:
        """`frame` is how many tokens there would be if the text were empty. No image is ever cut."""
        require_room(max([frame, *(placeholder.end + self.closing for placeholder in text.placeholders)]), length, what)
        return replace(text, tokens=without_end(text.tokens, length, self.closing))

    @cached_property
    def closing(self) -> int:
        """How many tokens follow every text or document."""
        after = _FIELD.split((self._framing or _BARE).prompt)[-1]
        framed_pair = self._framing and self._prompts.task is Task.RERANK
        return len(self._tokenizer.tokenize(after, parse_special=True)) + (self._tokenizer.add_eos and not framed_pair)

    def ranking(self, query: object, documents: object, options: RerankKeywords) -> Inputs:
        refuse_unknown(options, RerankKeywords.__annotations__, "option")
        self._prompts.require(Task.RERANK)
        prompt = self.prompt(options)
        truncation = self._truncation(options)
        longest = options.get("max_document_length")
        if longest is not None and checked(longest, int, "max_document_length") < 1:
            raise RequestError(f"max_document_length must be at least 1, not {longest}")
        pairs = self.pairs(query, documents, prompt)
        frame = len(next(pairs)[0].tokens)
        fitted = [self._fitted_pair(i, pair, frame, longest, truncation) for i, pair in enumerate(pairs)]
        texts = [text for text, _ in fitted]
        segments = [kinds for _, kinds in fitted]
        request = Encode([x.tokens for x in texts], self._prompts.pooling, segments, [x.placeholders for x in texts])
        return Inputs(request, truncation)

    def _fitted_pair(self, index: int, pair: _Pair, frame: int, longest: int | None, truncation: Truncation) -> _Pair:
        """`frame` is how many tokens the query takes with an empty document."""
        text, segments = pair
        what = f"document {index}, with the query,"
        whole = len(text.tokens)
        wanted = whole if longest is None else min(whole, frame + longest)
        truncation.check(wanted, what)
        length = min(wanted, truncation.limit)
        if length < whole and self._framing:
            text = self._without_end(text, frame, length, what)
            segments = segments[:length]
        elif length < whole:
            kept = self._kept_of_pair(whole, frame, wanted - frame, truncation.limit, what)
            text = TokenizedPrompt([token for part in kept for token in text.tokens[part]])
            segments = [kind for part in kept for kind in segments[part]]
        truncation.count(index, whole, len(self._prompts.fitting(text.tokens, what)))
        return text, segments

    def _kept_of_pair(self, whole: int, frame: int, document: int, limit: int, what: str) -> list[slice]:
        """The parts that remain of a cross-encoder's input, given how many tokens of the document are wanted."""
        special = len(self._tokenizer.tokenize_pair("", "")[0])
        require_room(special + 1, limit, what)
        query = frame - special
        kept_query, kept_document = longest_first(query, document, limit - special)
        opening = len(self._tokenizer.opening)
        return [
            slice(opening + kept_query),
            slice(opening + query, frame - self.closing + kept_document),
            slice(whole - self.closing, whole),
        ]

    def pairs(self, query: object, documents: object, prompt: str) -> Iterator[_Pair]:
        """What a reranker reads for an empty document, and then for each of these. The prompt goes before the query."""
        items = {"query": query if isinstance(query, Mapping) else checked(query, str, "query")}
        items |= {f"documents[{i}]": item for i, item in enumerate(_listed(documents, list[str], "documents"))}
        asked, *others = self._contents(items)
        for document in [_Content("", None, Attached()), *others]:
            if document.instruction is not None:
                raise RequestError("an instruction goes with the query, not with a document")
            if self._framing:
                text = self._framed({"{query}": asked, "{document}": document}, asked.instruction or prompt, [], [])
                yield text, [0] * len(text.tokens)
            elif asked.images.parts or document.images.parts:
                raise RequestError("this reranker has no prompt with a place for images; use one made for them")
            else:
                query_text = self._prepared(asked.text, prompt)
                ids, segments = self._tokenizer.tokenize_pair(query_text, self._prepared(document.text))
                yield TokenizedPrompt(ids), segments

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
    ) -> TokenizedPrompt:
        """The prompt is cut first, so that no text spells a control token."""
        framing = self._framing or _BARE
        attached = Attached()
        fields: dict[str, list[str | int]] = {"{instruction}": [instruction or framing.instruction or ""]}
        for name, content in contents.items():
            fields[name] = self._illustrated(content.text, attached.extend(content.images))
        parts = [part for piece in _FIELD.split(framing.prompt) for part in fields.get(piece) or self._split(piece)]
        ids = self._tokenizer.tokenize_parts(joined(parts))
        tokens, placeholders = attached.placed(opening + ids + closing, self._tokenizer)
        return TokenizedPrompt(tokens, placeholders=placeholders)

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


def embeddings(results: list[Rows], inputs: Inputs, pooling: str | None, options: EmbedKeywords) -> Any:
    """What `Model.embed` returns."""

    def normalized(x: Floats) -> Floats:
        if not options.get("normalize", True):
            return x
        return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12)

    rows = [x[..., : options.get("dimensions")] for x in _finite_in_order(results)]
    counts = options.get("counts", False)
    if pooling == "none":
        return reported([normalized(x) for x in rows], inputs.truncation, counts)
    return reported(normalized(np.stack(rows) if rows else np.zeros((0, 0), np.float32)), inputs.truncation, counts)


def scores(results: list[Rows], inputs: Inputs, options: RerankKeywords) -> Floats:
    """What `Model.rerank` returns."""
    rows = np.array(_finite_in_order(results), np.float32)
    counts = options.get("counts", False) or options.get("max_document_length") is not None
    return reported(rows[:, 0] if rows.shape[1:] == (1,) else rows, inputs.truncation, counts)


def _finite_in_order(results: list[Rows]) -> list[Floats]:
    if not all(np.isfinite(rows.values).all() for rows in results):
        raise RequestError("the model gave numbers that are not finite; its weights, or an adapter's, are damaged")
    return [rows.values for rows in sorted(results, key=lambda rows: rows.index)]


def _listed(given: object, kind: Any, what: str) -> list[Any]:
    """A list of this kind, in which mappings are welcome too. They are checked later, since they may hold images."""
    own = {i: x for i, x in enumerate(given) if isinstance(x, Mapping)} if isinstance(given, list | tuple) else {}
    if own and isinstance(given, list | tuple):
        given = ["" if i in own else item for i, item in enumerate(given)]
    return [own.get(i, item) for i, item in enumerate(checked(given, kind, what))]
