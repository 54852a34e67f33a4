"""Prevents special token injection: the text of messages never becomes control tokens.

Before a template sees a text, the characters that open and close special tokens, such as < and >, are swapped for
stand-ins that appear nowhere else. However the template trims, splits, joins or encodes that text, no token can then
start or end in it. Tokens are looked for in the rendered prompt, and only then are the characters swapped back.

A template could still put its own brackets around a text, as in '<' + key + '>'. So a text that is the name inside a
token also gets an extra stand-in at its end, which is later removed.

For some templates, puna adds tools and calls to a message's text. The special tokens that it writes there are put
between two seals, which are a random secret of the request. The added text begins with an empty pair of seals, so that
it does not get the trust of the message's author.
"""

import re
import string
from collections.abc import Container, Iterator
from typing import Any

from puna.chat.messages import REASONING_KEYS, Json
from puna.errors import RequestError
from puna.text import Tokenizer
from puna.text.vocabulary import TAG

# Rare ideographs: they have no case, are not white space, and repr() leaves them as they are.
_STAND_INS = range(0x20000, 0x2A6D7)
_BRACKET = re.compile(r"""[^\w\s"'\\]""")
_AROUND_NAME = string.punctuation + "｜"
# Templates look these up or compare with them, so they must arrive unchanged.
_PROTOCOL = frozenset(
    {
        *("role", "content", "type", "text", "name", "id", "tool_calls", "tool_call_id", *REASONING_KEYS),
        *("function", "arguments", "description", "parameters", "properties", "required", "items", "enum"),
        *("string", "number", "integer", "boolean", "array", "object", "null"),
    }
)
# Messages of these roles may hold markers: an earlier reply has its <think>, and a system prompt explains <tool_call>.
_TRUSTED_ROLES = ("system", "developer", "assistant")


class SpecialTokenGuard:
    """The characters and names that must be escaped for one template and vocabulary."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        vocabulary = tokenizer.vocabulary
        reserved = vocabulary.reserved
        self.finder = tokenizer.reserved
        self._tokens = vocabulary.tokens
        self.brackets = sorted({bracket for text in reserved for bracket in _brackets(text)})
        self.names = {_name(text) for text in reserved}
        self.characters = set(source).union(*reserved)
        # The template may look for the tags that it mentions. Those that overlap no token need no hiding.
        mentioned = set(TAG.findall(source)) - set(TAG.findall(" ".join(reserved)))
        self.tags = {tag for tag in mentioned if list(self.finder.split(tag)) == [tag]}
        self.trusted_tags = self.tags | vocabulary.markers.keys()

    def sealed(self, text: str, seal: str) -> str:
        """Put seals around the special tokens in a text that puna wrote, so that they stay special."""
        parts = self.finder.split(text)
        return "".join(part if isinstance(part, str) else seal + self._tokens[part] + seal for part in parts)


class Escaper:
    """Escapes one request's text with stand-in characters that do not occur in it, and unescapes the result."""

    def __init__(self, shield: SpecialTokenGuard, text: str, seal: str = "") -> None:
        self._shield = shield
        self._seal = seal
        used = shield.characters.union(text)
        free = (character for character in map(chr, _STAND_INS) if character not in used)
        self._stand_in = dict(zip(["", *shield.brackets], free))
        if len(self._stand_in) <= len(shield.brackets):
            raise RequestError("the conversation uses every rare ideograph from U+20000; leave a few of them out")
        self.stand_ins = "".join(self._stand_in.values())

    def message(self, message: Json, stem: str) -> Json:
        """Escape a message. `stem` is the part of its role that is not free text."""
        hidden = {}
        for key, value in message.items():
            trusted = message["role"] in _TRUSTED_ROLES and key in ("content", *REASONING_KEYS)
            hidden[self.value(key)] = value if key == "role" else self.value(value, trusted=trusted)
        if rest := message["role"].removeprefix(stem):
            hidden["role"] = stem + self._swap(rest) + self._stand_in[""]
        return hidden

    def option(self, value: Any) -> Any:
        """Escape a template variable. A word there selects a behaviour, so it may be the name of a token."""
        return self._escape(value, self._shield.tags) if isinstance(value, str) else self.value(value)

    def value(self, value: Any, *, trusted: bool = False) -> Any:
        if isinstance(value, list):
            return [self.value(item, trusted=trusted) for item in value]
        if isinstance(value, dict):
            return {self.value(key): self.value(item, trusted=trusted) for key, item in value.items()}
        if not isinstance(value, str) or value in _PROTOCOL:
            return value
        own, *added = value.split(self._seal) if self._seal else [value]
        hidden = self._escape(own, self._shield.trusted_tags if trusted else self._shield.tags)
        hidden += "".join(self._escape(piece, self._shield.tags) if i % 2 else piece for i, piece in enumerate(added))
        end = len(value.rstrip())
        if end and _name(value) in self._shield.names and value.strip() not in self._shield.trusted_tags:
            return hidden[:end] + self._stand_in[""] + hidden[end:]
        return hidden

    def unescape(self, text: str) -> str:
        for character, stand_in in self._stand_in.items():
            text = text.replace(stand_in, character)
        return text

    def parts(self, rendered: str) -> Iterator[str | int]:
        """The template's own special tokens as ids, and the true text between them."""
        for part in self._shield.finder.split(rendered):
            yield self.unescape(part) if isinstance(part, str) else part

    def _escape(self, text: str, visible: Container[str]) -> str:
        pieces = []
        done = 0
        for tag in TAG.finditer(text):
            if tag[0] in visible:
                pieces += [self._swap(text[done : tag.start()]), tag[0]]
                done = tag.end()
        return "".join([*pieces, self._swap(text[done:])])

    def _swap(self, text: str) -> str:
        for bracket in self._shield.brackets:
            text = text.replace(bracket, self._stand_in[bracket])
        return text


def _brackets(token: str) -> tuple[str, str]:
    """A token's first and last punctuation marks, other than those that JSON escapes, or else its ends."""
    marks = _BRACKET.findall(token) or token.strip() or token
    return marks[0], marks[-1]


def _name(text: str) -> str:
    return text.strip().strip(_AROUND_NAME).lower()
