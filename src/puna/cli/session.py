"""What a chat holds: its model, settings and conversation, which /load replaces and /save stores."""

import os
from collections.abc import Callable
from dataclasses import fields, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from puna import Model, store
from puna.cli import client
from puna.cli.asking import Asker, Turns
from puna.cli.attachments import spellings
from puna.cli.flags import given, load, setting_flags
from puna.cli.progress import progress_bar, progress_steps
from puna.cli.terminal import note
from puna.errors import PunaError, RequestError
from puna.store import ModelSource, StoredModel, parameters
from puna.store.derived import derive
from puna.store.model import Directives

# These settings suit only the model that they were given for.
_OWN_SETTINGS = ("adapters", "draft", "projector", "chat_template")
_PARAMETER_NAMES = {"max_tokens": "num_predict", "context": "num_ctx"}


class Session:
    """`settings` are the values of the load flags, and `ask` makes the Asker for the first model."""

    def __init__(self, name: str, settings: dict[str, Any], ask: Callable[[Model], Asker]) -> None:
        self._name = name
        self._settings = given(settings, setting_flags())
        self._source = _resolved(name)
        self._parameters: dict[str, Any] = {}  # those set in the chat, under a Modelfile's names
        self.asker = ask(_loaded(name, self._source, self._settings))
        self.turns: Turns = []
        self.images: list[Path] = []
        self.clear()

    def close(self) -> None:
        self.asker.model.close()

    def clear(self) -> None:
        """The model's own messages become turns, or a saved conversation could fill the context for good."""
        self.turns = self._source.messages[len(_instructions(self._source)) :]
        self.images = []

    @property
    def stored(self) -> StoredModel:
        return self._source if isinstance(self._source, StoredModel) else store.as_stored(self._name)

    @property
    def chat_template(self) -> str | None:
        """The name or file of the one that a flag has put in place of the model's."""
        return self._settings.get("chat_template")

    @property
    def system(self) -> str:
        """The system prompt that is in effect."""
        own = [self._source.system, *(message.get("content", "") for message in _instructions(self._source))]
        return "\n\n".join(filter(None, own)) if self.asker.system is None else self.asker.system

    @property
    def parameters(self) -> dict[str, Any]:
        """What flags and /set have changed, as far as a Modelfile can state it."""
        stated = {_PARAMETER_NAMES.get(name, name): value for name, value in self._changed().items()}
        return {name: value for name, value in stated.items() if _is_parameter(name, value)} | self._parameters

    def set_parameter(self, name: str, text: str | list[str]) -> None:
        stated = parameters.checked_parameters({name: text})
        if (option := "max_tokens" if name == "num_predict" else name) in self.asker.model.defaults:
            # -1 states no option, and None then asks for the default.
            self.asker.options[option] = parameters.options(stated).get(option)
        elif settings := parameters.settings(stated):
            self._switch(self._name, self._source, self._settings | settings)
        self._parameters |= stated

    def load(self, typed: str) -> None:
        """Begin anew with another model. As in Ollama, parameters stay and nothing is downloaded."""
        found = (name for name in spellings(typed) if os.path.exists(name) or os.path.isdir(name.rpartition(":")[0]))
        name = next(found, None)
        source = _resolved(name) if name else store.find(typed)
        settings = {key: value for key, value in self._settings.items() if key not in _OWN_SETTINGS}
        self._switch(name or typed, source, self._settings if source.path == self._source.path else settings)
        self.asker.system = None
        self.clear()

    def save(self, name: str) -> None:
        """Store the model with this session's system prompt, parameters and conversation, under a new name."""
        messages = [{key: value for key, value in turn.items() if key != "images"} for turn in self.turns]
        with progress_steps() as progress:
            stated = Directives(system=self.system, parameters=self.parameters, messages=messages)
            saved = derive(name, replace(self.stored, system="", messages=[]), stated, progress)
        note(f"Saved as {saved.name}.")
        if lost := self._not_saved():
            note(f"A stored model cannot hold these, so they are left out: {', '.join(lost)}.")
        if client.is_named():
            _send_to_server(saved)

    def _changed(self) -> dict[str, Any]:
        return {name: value for name, value in (self._settings | self.asker.options).items() if value is not None}

    def _not_saved(self) -> list[str]:
        bearing = {*_OWN_SETTINGS, *self.asker.options}
        kept = self.parameters
        names = [name for name in self._changed() if name in bearing and _PARAMETER_NAMES.get(name, name) not in kept]
        return names + ["the images"] * any(turn.get("images") for turn in self.turns)

    def _switch(self, name: str, source: ModelSource, settings: dict[str, Any]) -> None:
        """The old model goes first, since memory may not hold both. It comes back if the new one cannot chat."""
        self.close()
        try:
            model = _loaded(name, source, settings)
            if model.embeds:
                model.close()
                raise RequestError(f"{name} is an embedding model, which cannot chat")
        except (PunaError, KeyboardInterrupt):
            self.asker.model = _loaded(self._name, self._source, self._settings)
            raise
        self.asker.model = model
        self._name = name
        self._source = source
        self._settings = settings


def _resolved(name: str) -> ModelSource:
    with progress_bar("Preparing") as progress:
        return store.resolve(name, progress)


def _loaded(name: str, source: ModelSource, settings: dict[str, Any]) -> Model:
    return load(replace(source, messages=_instructions(source)) if isinstance(source, StoredModel) else name, settings)


def _instructions(source: ModelSource) -> Turns:
    """The system messages with which a model's own messages begin."""
    return list(takewhile(lambda message: message.get("role") == "system", source.messages))


def _is_parameter(name: str, value: object) -> bool:
    try:
        parameters.typed(name, value)
    except RequestError:
        return False
    return True


def _send_to_server(model: StoredModel) -> None:
    """`puna list` and the other verbs act on the server that OLLAMA_HOST names, so it gets the model too."""
    if any((listed.name, listed.digest) == (model.name, model.digest) for listed in client.models()):
        return
    directives = {field.name: getattr(model, field.name) for field in fields(Directives)}
    with progress_steps() as progress:
        recipe = store.recipe_of_modelfile(store.show(model).modelfile, Path(), client.upload, progress)
        client.create(model.name, replace(recipe, **directives), progress)
    note("The server at OLLAMA_HOST has it too.")
