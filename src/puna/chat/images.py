"""Carries images through a chat template.

Each image becomes a marker in its message's text, which survives every rewriting of the conversation. The template then
gets an image part if it supports those, or else the model's placeholder. In the rendered text, each placeholder is
replaced by that image's part of the prompt.
"""

import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from puna.chat.messages import Json
from puna.errors import RequestError
from puna.text.specials import Part, joined

_SECRET = secrets.token_hex(16)  # never rendered, so no text can forge a marker
# Parts are joined by newlines for some templates, but none should separate an image from its neighbours.
_MARKER = re.compile(rf"\n?{_SECRET}(\d+){_SECRET}\n?")


def take_images(messages: Any, more: Mapping[str, object]) -> tuple[Any, dict[str, object]]:
    """Replace images by markers. Returns the messages, and the images by their location in the request.

    The images in `more` go at the start of the last user message.

    Malformed input is left for the usual checks of messages.
    """
    if isinstance(messages, str) and more:
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, list | tuple) or not all(isinstance(message, Mapping) for message in messages):
        return messages, {}
    asking = max((i for i, message in enumerate(messages) if message.get("role") == "user"), default=None)
    if more and asking is None:
        raise RequestError("images go with a user's message, and there is none")
    found: dict[str, object] = {}
    return [_marked(m, f"messages[{i}]", more if i == asking else {}, found) for i, m in enumerate(messages)], found


def _marked(message: Mapping[str, Any], where: str, more: Mapping[str, object], found: dict[str, object]) -> Json:
    def marker(what: str, image: object) -> Json:
        found[what] = image
        return {"type": "text", "text": f"{_SECRET}{len(found) - 1}{_SECRET}"}

    marked = dict(message)
    own = marked.pop("images", None)
    if not isinstance(own, list | tuple | None):
        raise RequestError(f"{where}.images must be a list")
    opening = {f"{where}.images[{i}]": image for i, image in enumerate(own or [])} | dict(more)
    markers = [marker(*item) for item in opening.items()]
    content = marked.get("content")
    if markers and isinstance(content, str | None):
        content = [{"type": "text", "text": content}] if content else []
    if isinstance(content, list | tuple):
        parts = [marker(f"{where}.content[{i}]", _image_of(p)) if _is_image(p) else p for i, p in enumerate(content)]
        marked["content"] = markers + parts
    return marked


def _is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def _image_of(part: Mapping[str, Any]) -> object:
    image = part.get(part["type"])
    return image.get("url") if isinstance(image, Mapping) else image


@dataclass(frozen=True)
class PromptImages:
    """Each image's part of the prompt. Its texts may spell control tokens, and its ids pass unchanged."""

    placeholder: str
    parts: Sequence[Sequence[Part]]

    def for_template(self, messages: list[Json], takes_parts: bool) -> tuple[list[Json], list[int]]:
        """The messages without their markers, and the order of their images."""
        order: list[int] = []

        def text(marked: str) -> str:
            order.extend(map(int, _MARKER.findall(marked)))
            return _MARKER.sub(lambda _: self.placeholder, marked)

        def parts(marked: str) -> list[Json]:
            pieces = _MARKER.split(marked)
            order.extend(map(int, pieces[1::2]))
            return [{"type": "image"} if i % 2 else {"type": "text", "text": x} for i, x in enumerate(pieces) if x]

        def shown(message: Json) -> Json:
            content = message.get("content") or ""
            if _SECRET not in str(content):
                return message
            if not takes_parts or message["role"] != "user":
                whole = content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)
                return message | {"content": text(whole)}
            texts = [content] if isinstance(content, str) else [part["text"] for part in content]
            return message | {"content": [part for each in texts for part in parts(each)]}

        return [shown(message) for message in messages], order

    def filled(self, text: str, order: Iterable[int], split: Callable[[str], Iterable[Part]]) -> Iterator[Part]:
        """The parts of a text with an image at each placeholder. `split` finds the special tokens of a text."""
        first, *rest = text.split(self.placeholder)
        images = [self.parts[number] for number in order]
        if len(rest) != len(images):
            raise RequestError(f"the prompt has {len(rest)} of {self.placeholder}, but there are {len(images)} images")
        parts = [first, *(part for image, after in zip(images, rest) for part in (*image, after))]
        for part in joined(parts):
            yield from split(part) if isinstance(part, str) else [part]
