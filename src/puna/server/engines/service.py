"""The answer to each call, in terms of the public interface. This runs in a model's process."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

import puna
from puna.errors import RequestError, ResourceError
from puna.server.engines import messages as m
from puna.server.engines.slots import Slots
from puna.server.engines.writing import generate, token_ids
from puna.store import StoredModel

# The settings that `fit` takes.
_PLANNED = {"context", "memory", "device", "gpu_memory", "draft", "adapters", "kv_type", "projector", "image_tokens"}
_LARGEST = 32760  # llama-server's, which fits 16 bits


class Service:
    _model: puna.Model  # once loaded

    def __init__(self) -> None:
        self._slots = defaultdict[int, Slots](Slots)  # by API key

    async def answer(self, call: m.AnyCall, give: Callable[[object], None]) -> None:
        match call:
            case m.Generate():
                lora = call.options.pop("lora", None)
                await generate(_with_lora(self._model, lora), self._slots[call.owner], call, give)
            case m.Adapters():
                self._model = _with_lora(self._model, call.lora)
                loras = _loras(self._model).values()
                give([{"id": i, "path": each.name, "scale": each.scale} for i, each in enumerate(loras)])
            case m.Embed():
                give(await self._embed(call))
            case m.Rerank():
                give(await self._rerank(call))
            case m.BusySlots():
                give(self._slots[call.owner].busy)
            case _:
                give(await asyncio.to_thread(self._answer_blocking, call))

    def _answer_blocking(self, call: m.Call) -> object:
        match call:
            case m.Load():
                self._model = _with_lora(puna.load(call.model, **_settings(call)), call.lora)
                footprint = msgspec.structs.replace(_footprint(self._model.plan), context=self._model.context)
                return msgspec.structs.replace(footprint, defaults=self._model.defaults, sees=self._model.sees)
            case m.Fit():
                return _footprint(_plan(call.model, _settings(call)))
            case m.Render():
                tokens = self._model.chat_tokens(call.messages, **call.options)
                return m.Start(
                    prompt_tokens=len(tokens), text=self._model.apply_template(call.messages, **call.options)
                )
            case m.Tokenize():
                ids = self._model.tokenize(call.text, add_special=call.add_special, parse_special=call.parse_special)
                return [m.Token(id=id_, data=self._model.tokenizer.piece(id_)) for id_ in ids] if call.spelled else ids
            case m.Detokenize():
                return self._model.detokenize(call.tokens, special=True)
            case m.SaveSlot():
                return self._save(call)
            case m.EraseSlot():
                return self._slots[call.owner].erase(call.slot, call.salt)
            case m.Restore():
                return self._model.load_state(call.path).prompt_tokens
        raise TypeError(call)

    def _save(self, call: m.SaveSlot) -> int:
        if not (tokens := self._slots[call.owner].tokens(call.slot, call.salt)):
            raise RequestError(
                f"slot {call.slot} holds no cached request of text alone; send one with that id_slot and the same "
                "API key and cache_salt, and then save it"
            )
        try:
            call.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ResourceError(f"cannot make the folder for slots: {error.strerror}; check PUNA_HOME") from error
        return self._model.save_state(call.path, tokens[: self._model.context]).prompt_tokens

    async def _embed(self, call: m.Embed) -> m.Vectors:
        model = self._model
        texts = await asyncio.to_thread(
            lambda: [token_ids(model, x, parse_special=False) if isinstance(x, list) else x for x in call.inputs]
        )
        options = self._input_options(call)
        # Ollama's clients send a chat model's context out of habit. One that is too long is not meant for this one.
        if call.context and call.context <= model.plan.context:
            options["max_length"] = call.context
        rows = found = await model.aembed(texts, normalize=False, dimensions=call.dimensions, **options)
        if texts and call.norm >= 0:
            lengths = np.linalg.norm(rows.astype(float), call.norm or np.inf, axis=1, keepdims=True)
            rows = rows / np.maximum(lengths, 1e-12) * (1 if call.norm else _LARGEST)
        packed = [row.astype("<f4").tobytes() for row in rows]
        return m.Vectors(rows=packed, tokens=found.tokens, truncated=found.truncated)

    async def _rerank(self, call: m.Rerank) -> m.Scores:
        options: m.Json = self._input_options(call) | {"max_document_length": call.max_document_length}
        scores: Any = await self._model.arerank(call.query, call.documents, **options)
        if scores.ndim > 1:
            raise RequestError("the model is a classifier with several scores for each text; use a reranker")
        return m.Scores(scores=scores.tolist(), tokens=scores.tokens, truncated=scores.truncated)

    def _input_options(self, call: m.Encode) -> m.Json:
        max_length = call.max_length and min(call.max_length, self._model.context)
        return {"truncate": call.truncate, "max_length": max_length, "prompt_name": call.prompt_name, "counts": True}


def _loras(model: puna.Model) -> dict[int, puna.Adapter]:
    """By their numbers among all the adapters."""
    return {number: adapter for number, adapter in enumerate(model.adapters) if adapter.kind == "lora"}


def _with_lora(model: puna.Model, lora: list[m.Json] | None) -> puna.Model:
    """As in llama-server, the LoRA adapters that are not listed are off, and control vectors stay as they are."""
    if lora is None:
        return model
    numbers = list(_loras(model))
    if unknown := [entry["id"] for entry in lora if entry["id"] >= len(numbers)]:
        raise RequestError(f"the model has no LoRA adapter with the id {unknown[0]}; see GET /lora-adapters")
    scales = dict(enumerate(adapter.scale for adapter in model.adapters)) | dict.fromkeys(numbers, 0)
    return model.with_adapters(scales | {numbers[entry["id"]]: entry["scale"] for entry in lora})


def _settings(call: m.Fit) -> m.Json:
    """The server's context is for all its models, so one with less keeps its own."""
    if "context" not in call.settings:
        return call.settings
    own = _plan(call.model, call.settings | {"context": None}).wanted_context
    return call.settings if call.settings["context"] <= own else call.settings | {"context": None}


def _plan(model: StoredModel, settings: m.Json) -> puna.Plan:
    return puna.fit(model, **{name: settings[name] for name in settings.keys() & _PLANNED})


def _footprint(plan: puna.Plan) -> m.Footprint:
    size = plan.weights + plan.scratch + plan.cache
    on_gpus = sum(gpu.weights + gpu.scratch + gpu.cache for gpu in plan.gpus)
    return m.Footprint(
        size=size,
        context=plan.context,
        wanted_context=plan.wanted_context,
        mapped=plan.mapped,
        on_gpus=on_gpus,
        uses_cpu=plan.weights > 0,
    )
