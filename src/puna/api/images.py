"""From the images that a caller gives to the parts of a prompt, and the items that the engine encodes."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from puna import gguf, quota
from puna.engine.memory_plan import PREPROCESSED_BYTES
from puna.engine.messages import MultimodalItem, MultimodalPlaceholder
from puna.engine.prepared_model import Projector
from puna.errors import ContextError, PunaError, RequestError
from puna.nn.vision import PlaceholderTokens, ProcessedImage, VisionEncoder
from puna.text import Tokenizer

if TYPE_CHECKING:
    from puna.chat.images import PromptImages
    from puna.media.images import ImageInput

ANY_IMAGE = "<__media__>"  # llama.cpp's placeholder, for a text that is to suit every model
MOST_IMAGES = 1024  # in one request


def find_projector(file: gguf.ModelFile, paths: Sequence[Path], most_tokens: int | None) -> Projector | None:
    if not paths and not file.embedded:
        return None
    from puna.models.vision.projector import embedded_projector, trace_vision

    found = gguf.read(paths[0]) if paths else embedded_projector(file)
    return Projector(found, trace_vision(found, file.metadata, most_tokens)) if found else None


def optional_projector(file: gguf.ModelFile, paths: Sequence[Path], most_tokens: int | None) -> Projector | None:
    """The model is whole without a projector that nobody named, so one that cannot be used is only warned of."""
    try:
        return find_projector(file, paths, most_tokens)
    except PunaError as error:
        logging.getLogger("puna").warning("the model cannot take images: %s", error)
        return None


@dataclass
class Attached:
    """The images of one prompt. Until it is placed, the nth placeholder is so many tokens with the id ~n."""

    parts: list[list[str | int]] = field(default_factory=list)  # for each image
    runs: list[tuple[PlaceholderTokens, MultimodalItem, int]] = field(default_factory=list)  # with the item's first row

    def add(self, item: MultimodalItem, parts: Sequence[str | int | PlaceholderTokens]) -> None:
        self.parts.append([])
        row = 0
        for part in parts:
            if isinstance(part, PlaceholderTokens):
                self.parts[-1] += [~len(self.runs)] * part.length
                self.runs.append((part, item, row))
                row += part.rows
            else:
                self.parts[-1].append(part)

    def extend(self, other: "Attached") -> list[list[str | int]]:
        """Take on another's images, and give the parts of each as they are numbered here."""
        first = len(self.runs)
        parts = [[x - first if isinstance(x, int) and x < 0 else x for x in image] for image in other.parts]
        self.parts += parts
        self.runs += other.runs
        return parts

    def placed(self, ids: list[int], tokenizer: Tokenizer) -> tuple[list[int], tuple[MultimodalPlaceholder, ...]]:
        own = [tokenizer.vocabulary.reserved.get(tokens.token, 0) for tokens, _, _ in self.runs]
        starts = [i for i, token in enumerate(ids) if token < 0 and (not i or ids[i - 1] != token)]
        return [own[~token] if token < 0 else token for token in ids], tuple(
            MultimodalPlaceholder(i, *self.runs[~ids[i]]) for i in starts
        )


class _Views(Sequence[Any]):
    """Views that are made only if the engine turns out to need them."""

    def __init__(self, count: int, make: Callable[[], Sequence[Any]]) -> None:
        self._count = count
        self._make = cache(make)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._make()[index]


class Images:
    """Remembers how images were cut, and the views of the latest, so that a conversation's are decoded only once."""

    def __init__(self, vision: VisionEncoder | None, context: int) -> None:
        self.vision = vision
        self._context = context
        self._outlines: OrderedDict[bytes, tuple[int, Sequence[str | int | PlaceholderTokens]]] = OrderedDict()
        self._views: OrderedDict[bytes, Sequence[Any]] = OrderedDict()
        self._lock = threading.Lock()
        self._decoding = threading.Lock()  # one image at a time, which bounds the memory that decoding takes

    def attach(self, images: Mapping[str, object]) -> "tuple[PromptImages, Attached]":
        """The keys say in messages which image is meant."""
        from puna.chat.images import PromptImages

        if not self.vision:
            raise RequestError("this model cannot take images; use one that can, and keep its mmproj file beside it")
        if len(images) > MOST_IMAGES:
            raise RequestError(f"there are more than {MOST_IMAGES} images; leave some out")
        attached = Attached()
        tokens = 0
        for what, image in images.items():
            digest, cut = self._cut(self.vision, image, what)
            rows = sum(part.rows for part in cut.parts if isinstance(part, PlaceholderTokens))
            if (tokens := tokens + rows) > self._context:
                raise ContextError(
                    f"the images take {tokens} tokens or more, but the context holds {self._context}; "
                    "leave some out, or load the model with fewer image_tokens",
                    tokens,
                    self._context,
                )
            attached.add(MultimodalItem(digest, cut.views, rows), cut.parts)
        return PromptImages(self.vision.placeholder, attached.parts), attached

    def _cut(self, vision: VisionEncoder, image: object, what: str) -> tuple[bytes, ProcessedImage]:
        from puna.media.images import given

        named = given(image, what)
        if cut := self._recalled(vision, named):
            return named.digest, cut
        with quota.borrowed(named.peak_bytes()), self._decoding:
            cut = self._recalled(vision, named) or self._remembered(named.digest, vision.preprocess(named.pixels()))
        quota.current.get().charge(sum(view.nbytes for view in cut.views))  # the request keeps them until it ends
        return named.digest, cut

    def _recalled(self, vision: VisionEncoder, named: "ImageInput") -> ProcessedImage | None:
        with self._lock:
            if named.digest not in self._outlines:
                return None
            self._outlines.move_to_end(named.digest)
            count, parts = self._outlines[named.digest]
            views = self._views.get(named.digest) or _Views(count, lambda: vision.preprocess(named.pixels()).views)
        return ProcessedImage(views, parts)

    def _remembered(self, digest: bytes, cut: ProcessedImage) -> ProcessedImage:
        with self._lock:
            self._outlines[digest] = (len(cut.views), cut.parts)
            self._views[digest] = list(cut.views)
            if len(self._outlines) > MOST_IMAGES:
                self._outlines.popitem(last=False)
            while sum(view.nbytes for views in self._views.values() for view in views) > PREPROCESSED_BYTES:
                self._views.popitem(last=False)
        return cut


def listed(images: Any) -> dict[str, object]:
    """The option `images`, in which text that is not a URL is a path."""
    several = isinstance(images, list | tuple)
    each = images if several else [] if images is None else [images]
    return {f"images[{i}]": Path(x) if isinstance(x, str) and not _is_url(x) else x for i, x in enumerate(each)}


def _is_url(text: str) -> bool:
    return text[:8].lower().startswith(("data:", "http://", "https://"))
