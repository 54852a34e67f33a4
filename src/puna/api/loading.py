"""Finding, planning and loading models."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from puna import gguf, text
from puna.api.model import Model
from puna.api.prompts import Prompts
from puna.engine.budget import Plan
from puna.engine.loading import Prepared, Settings, load_scheduler, prepare, start
from puna.engine.options import checked, stated_defaults
from puna.errors import RequestError
from puna.store import locate

Name = str | os.PathLike[str]


def _locate(name: Name, progress: Callable[[int, int], None] | None = None) -> Path:
    if not isinstance(name, str | os.PathLike):
        raise RequestError(f"a model is named by text or a path, not by a {type(name).__name__}")
    return locate(name, progress)


def _prepare(name: Name, draft: Name | None, progress: Callable[[int, int], None] | None, **settings: Any) -> Prepared:
    chosen = checked({**settings, "kv_type": str(settings["kv_type"]).lower()}, Settings, "setting")
    file = gguf.read(_locate(name, progress))
    return prepare(file, None if draft is None else gguf.read(_locate(draft, progress)), chosen)


def load(
    name: Name,
    *,
    threads: int | None = None,
    context: int | None = None,
    memory: int | None = None,
    device: str = "auto",
    speculate: bool = True,
    draft: Name | None = None,
    kv_type: str = "f16",
    chat_template: Name | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Model:
    """Load a GGUF file, a Hugging Face folder or `owner/repo[:tag]`, downloading and converting it once if need be.

    `threads` defaults to the usable physical cores, `context` to what the model was trained on, and `memory`, in
    bytes, to what is available. `draft` names a small model of the same vocabulary to guess ahead. `chat_template` is
    used instead of the model's: a name such as "chatml", a path, or Jinja source. `progress` is called with bytes done
    and their total while converting.
    """
    if chat_template is not None:
        from puna.chat.named import template_source

        chat_template = template_source(chat_template)
    prepared = _prepare(
        name,
        draft,
        progress,
        threads=threads,
        context=context,
        memory=memory,
        device=device,
        speculate=speculate,
        kv_type=kv_type,
    )
    metadata = prepared.file.metadata
    defaults = stated_defaults(metadata)
    with ThreadPoolExecutor(1) as pool:  # the weights are repacked by native threads while the tokenizer is built
        loading = pool.submit(load_scheduler, prepared)
        prompts = Prompts(prepared.models[0], text.Tokenizer(metadata), prepared.plan.context, chat_template)
        scheduler = loading.result()
    return Model(start(prepared, scheduler, prompts.tokenizer), prompts, prepared.plan, defaults)


def fit(
    name: Name,
    *,
    context: int | None = None,
    memory: int | None = None,
    draft: Name | None = None,
    kv_type: str = "f16",
    progress: Callable[[int, int], None] | None = None,
) -> Plan:
    """The memory plan that `load` would follow. No weights are loaded."""
    return _prepare(name, draft, progress, context=context, memory=memory, kv_type=kv_type).plan


def load_tokenizer(name: Name) -> text.Tokenizer:
    """A model's tokenizer alone. No weights are read."""
    return text.load_tokenizer(_locate(name))
