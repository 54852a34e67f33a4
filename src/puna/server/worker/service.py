"""The answer to each call, in terms of the public interface. This runs in a model's process."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import chain
from typing import Any

import msgspec
import numpy as np

import puna
from puna import quota
from puna.api.model import runtime_of
from puna.errors import RequestError, ResourceError
from puna.options import FitKeywords
from puna.options.table import rows
from puna.rpc.worker import OpenCall
from puna.server import messages as m
from puna.server.worker.call_quota import CallQuota, current_quota
from puna.server.worker.generation import CompletionRun, charge_for_rendering, has_images, token_ids
from puna.server.worker.slots import Slots
from puna.store import StoredModel

_LARGEST = 32760  # llama-server's, which fits 16 bits
_CLUSTER_BYTES = 256 << 20  # that a model on a cluster takes here, for its tokenizer and for Ray's client
# The memory that a reply takes in both processes, for each byte of its text and of its vectors.
_TEXT_COPIES = 5
_VECTOR_COPIES = 16
_IDS_AT_ONCE = 1 << 15


class ModelService:
    _model: puna.Model  # once loaded

    def __init__(self, model: puna.Model | None = None) -> None:
        """Without a model, it waits for a `Load`."""
        self._slots = defaultdict[int, Slots](Slots)  # by API key
        self._loaded = model is not None
        if model is not None:
            self._model = model

    async def handle(self, request: m.AnyCall, call: OpenCall) -> None:
        with closing(CallQuota(call, type(request), _brings_images(request))) as own:
            quota.current.set(own)
            await self._answer(request, call.send)

    async def _answer(self, call: m.AnyCall, give: Callable[[object], None]) -> None:
        match call:
            case m.Complete():
                lora = call.options.pop("lora", None)
                model = puna.Model(runtime_of(_with_lora(self._model, lora)).as_one_request())
                await CompletionRun(model, self._slots[call.owner], call, give).run()
            case m.Adapters():
                self._model = _with_lora(self._model, call.lora)
                loras = _loras(self._model).values()
                give([{"id": i, "path": each.name, "scale": each.scale} for i, each in enumerate(loras)])
            case m.EmbedInputs():
                give(await self._embed(call))
            case m.Rerank():
                give(await self._rerank(call))
            case m.Tokenize():
                parts = self._tokenize(call)
                while part := await asyncio.to_thread(next, parts, b""):
                    give(part)
            case m.GetStatus():
                give(self._status())
            case m.LimitCache():
                await runtime_of(self._model).aresize_cache(call.size / self._model.plan.cache_budget)
                give(True)
            case m.BusySlots():
                give(self._slots[call.owner].busy)
            case _:
                give(await asyncio.to_thread(self._answer_blocking, call))

    def _answer_blocking(self, call: m.WorkerCall) -> object:
        match call:
            case m.Load():
                return self._load(call)
            case m.Fit():
                return _footprint(_plan(call.model, _settings(call)), call)
            case m.Render():
                charge_for_rendering(call)
                tokens = self._model.chat_tokens(call.messages, **call.options)
                return m.PromptInfo(length=len(tokens), text=self._model.apply_template(call.messages, **call.options))
            case m.Detokenize():
                return self._detokenize(call.tokens)
            case m.SaveSlot():
                return self._save(call)
            case m.EraseSlot():
                return self._slots[call.owner].erase(call.slot, call.salt)
            case m.RestoreSlot():
                with quota.borrowed(call.path.stat().st_size):
                    return self._model.load_state(call.path, cache_salt=call.salt).prompt_tokens
        raise TypeError(call)

    def _load(self, call: m.Load) -> m.ModelInfo:
        self._model = model = _with_lora(puna.load(call.model, **_settings(call)), call.lora)
        self._loaded = True
        info = _footprint(model.plan, call)
        return msgspec.structs.replace(info, context=model.context, defaults=model.defaults, sees=model.sees)

    def _status(self) -> m.WorkerStatus:
        if not self._loaded or not (activity := runtime_of(self._model).activity()):
            return m.WorkerStatus()
        budget = _resizable(self._model.plan)
        return m.WorkerStatus(
            busy=activity.busy,
            steps=activity.steps,
            overhead=time.thread_time(),
            cache_used=math.ceil(activity.cache_used * budget),
            cache_needs=[math.ceil(need * budget) for need in activity.cache_needs],
        )

    def _tokenize(self, call: m.Tokenize) -> Iterator[bytes]:
        tokenizer = self._model.tokenizer
        batches = tokenizer.tokenize_lazily([call.text], parse_special=call.parse_special)
        if call.add_special:
            batches = chain([tokenizer.opening], batches, [tokenizer.closing])
        for ids in filter(None, batches):
            items = [_with_piece(id_, tokenizer.piece(id_)) for id_ in ids] if call.spelled else ids
            part = msgspec.json.encode(items)[1:-1]
            current_quota().charge(len(part))
            yield part

    def _detokenize(self, ids: list[int]) -> str:
        """A few bytes may name a long token, so the text of many ids is measured before it is made."""
        for start in range(0, len(ids) - _IDS_AT_ONCE, _IDS_AT_ONCE):
            text = self._model.detokenize(ids[start : start + _IDS_AT_ONCE], special=True)
            current_quota().charge(_TEXT_COPIES * len(text.encode()))
        return self._model.detokenize(ids, special=True)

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
        tokens = tokens[: self._model.context]
        plan = self._model.plan
        whole = plan.cache + sum(gpu.cache for gpu in plan.gpus)
        with quota.borrowed(whole * len(tokens) // plan.context):  # the state is copied before it is written
            return self._model.save_state(call.path, tokens, cache_salt=call.salt).prompt_tokens

    async def _embed(self, call: m.EmbedInputs) -> m.Embeddings:
        model = self._model
        texts = await asyncio.to_thread(
            lambda: [token_ids(model, x, parse_special=False) if isinstance(x, list) else x for x in call.inputs]
        )
        options = self._input_options(call)
        # Ollama's clients send a chat model's context out of habit. One that is too long is not meant for this one.
        if call.context and call.context <= model.plan.context:
            options["max_length"] = call.context
        width = runtime_of(model).unfused.stacks[0].final.width  # an embedding is about as wide as the last layer
        await current_quota().acharge(_VECTOR_COPIES * 4 * width * len(texts))
        found = await model.aembed(texts, normalize=False, dimensions=call.dimensions, **options)
        packed = await asyncio.to_thread(_packed, found, call.norm)
        return m.Embeddings(rows=packed, tokens=found.tokens, truncated=found.truncated)

    async def _rerank(self, call: m.Rerank) -> m.RerankScores:
        options: m.Json = self._input_options(call) | {"max_document_length": call.max_document_length}
        scores: Any = await self._model.arerank(call.query, call.documents, **options)
        if scores.ndim > 1:
            raise RequestError("the model is a classifier with several scores for each text; use a reranker")
        return m.RerankScores(scores=scores.tolist(), tokens=scores.tokens, truncated=scores.truncated)

    def _input_options(self, call: m.PoolingCall) -> m.Json:
        max_length = call.max_length and min(call.max_length, self._model.context)
        return {"truncate": call.truncate, "max_length": max_length, "prompt_name": call.prompt_name, "counts": True}


def _brings_images(call: m.WorkerCall) -> bool:
    match call:
        case m.Complete() | m.Render():
            return has_images(call)
        case m.EmbedInputs():
            return any(isinstance(item, dict) for item in call.inputs)
        case m.Rerank():
            return any(isinstance(item, dict) for item in (call.query, *call.documents))
    return False


def _with_piece(id_: int, data: bytes) -> m.Json:
    """A piece that is not UTF-8 is given as its bytes."""
    text = data.decode(errors="replace")
    return {"id": id_, "piece": text if text.encode() == data else list(data)}


def _packed(vectors: Any, norm: int) -> list[bytes]:
    if len(vectors) and norm >= 0:
        lengths = np.linalg.norm(vectors.astype(float), norm or np.inf, axis=1, keepdims=True)
        vectors = vectors / np.maximum(lengths, 1e-12) * (1 if norm else _LARGEST)
    return [vector.astype("<f4").tobytes() for vector in vectors]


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
    return puna.fit(model, **{name: settings[name] for name in settings.keys() & rows(FitKeywords)})


def _resizable(plan: puna.Plan) -> int:
    """A KV cache that is wholly on GPUs takes none of the shared memory."""
    return plan.cache_budget if plan.cache else 0


def _footprint(plan: puna.Plan, call: m.Fit) -> m.ModelInfo:
    here = "cluster" not in call.settings
    size = plan.weights + plan.scratch + plan.cache
    on_gpus = sum(gpu.weights + gpu.scratch + gpu.cache for gpu in plan.gpus)
    return m.ModelInfo(
        size=size,
        context=plan.context,
        wanted_context=plan.wanted_context,
        mapped=plan.mapped,
        fixed=plan.fixed if here else _CLUSTER_BYTES,
        cache=plan.cache if here else 0,
        cache_budget=_resizable(plan) if here else 0,
        on_gpus=on_gpus,
        uses_cpu=plan.weights > 0,
        left_out=plan.left_out,
    )
