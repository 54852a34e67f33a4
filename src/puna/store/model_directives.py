"""Checks, inherits and stores a model's directives: all that a Modelfile says besides its files."""

import dataclasses
import re

import msgspec

from puna import gotemplate
from puna.errors import RequestError
from puna.store import blobs, manifest
from puna.store.blobs import PendingLayer
from puna.store.model import Directives
from puna.store.modelfile import ROLES
from puna.store.parameters import checked_parameters


def checked(directives: Directives) -> Directives:
    """Validate a user's directives, so that bad ones are refused before any file is copied."""
    from puna.chat.renderers import JINJA_MARK, check_parser, check_renderer

    if directives.requires and not re.fullmatch(r"v?\d+\.\d+\.\d+[\w.+-]*", directives.requires):
        raise RequestError(f"REQUIRES must be a version such as 0.14.0, not {directives.requires[:40]!r}")
    for message in directives.messages:
        if message.get("role") not in (*ROLES, "tool") or not isinstance(message.get("content", ""), str):
            raise RequestError(f"a model's messages each need text and a role of {', '.join(ROLES)}")
        if message.get("images"):
            raise RequestError("a model's own messages cannot hold images; send those with each request")
    try:
        if not directives.template.startswith(JINJA_MARK):
            gotemplate.parse(directives.template)
    except gotemplate.TemplateError as error:
        raise RequestError(f"the TEMPLATE {error}") from error
    check_renderer(directives.renderer)
    check_parser(directives.parser)
    return dataclasses.replace(directives, parameters=checked_parameters(directives.parameters))


def inherited(base: Directives, new: Directives) -> Directives:
    """Parameters are replaced one by one, licences add up, and all else is replaced if it is stated."""
    stated = {name: getattr(new, name) or getattr(base, name) for name in Directives.__dataclass_fields__}
    licenses = list(dict.fromkeys(base.licenses + new.licenses))
    return dataclasses.replace(Directives(**stated), parameters=base.parameters | new.parameters, licenses=licenses)


def parts(directives: Directives) -> list[PendingLayer]:
    try:
        parameters = msgspec.json.encode(directives.parameters, order="sorted") if directives.parameters else b""
        layers = [
            (manifest.TEMPLATE, directives.template.encode()),
            (manifest.SYSTEM, directives.system.encode()),
            *((manifest.LICENSE, text.encode()) for text in directives.licenses),
            (manifest.PARAMETERS, parameters),
            (manifest.MESSAGES, msgspec.json.encode(directives.messages) if directives.messages else b""),
        ]
    except UnicodeEncodeError as error:
        raise RequestError("the model's texts hold half of a surrogate pair; send valid Unicode") from error
    if len(layers) > manifest.MAX_LAYERS // 2:
        raise RequestError(f"a model has at most {manifest.MAX_LAYERS // 2} licences")
    return [blobs.from_bytes(media_type, data) for media_type, data in layers if data]
