"""Answers a `Complete`: from the call to the model's stream, and from its pieces to those that are sent."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import puna
from puna.api import history_truncation as truncation
from puna.results import Logprob, Piece, Usage
from puna.server.messages import Complete, Json, LogprobJson, Prompt, PromptInfo, Render, ServedPiece
from puna.server.worker import logprobs
from puna.server.worker.call_quota import current_quota
from puna.server.worker.slots import Slots
from puna.tool_calls import ToolCallDelta, merged

# Each delivery wakes this loop, the server and a client, which take a core from the model.
_SECONDS_BETWEEN_DELIVERIES = 0.025
_LEAST_SECONDS = 1e-6
_PROMPT_TEXTS = ("tools", "suffix", "middle", "files")  # the options that become part of a prompt
# The memory that these take in all the processes until a reply has been sent.
_RENDERED_BYTES = 12  # for each character that goes to a template
_PIECE_BYTES = 400
_LOGPROB_BYTES = 1200
_SCORE_BYTES = 120  # for each alternative to a token of the prompt
_JSON_COPIES = 6
_SCORED_AT_ONCE = 2  # of a call's prompts
_LOGIT_ROWS = 3 * 64  # the most that a prompt has on their way while it is scored


class CompletionRun:
    """One call, with all its prompts and choices."""

    def __init__(self, model: puna.Model, slots: Slots, call: Complete, send: Callable[[ServedPiece], None]) -> None:
        self._model = model
        self._slots = slots
        self._call = call
        self._send = send
        self._choices = defaultdict[int, _WholeChoice](_WholeChoice)  # unless the call streams
        self._scoring = asyncio.Semaphore(_SCORED_AT_ONCE)

    async def run(self) -> None:
        current_quota().limit_prompts(self._model.context)
        prompts: list[Prompt | None] = [*self._call.prompts] or [None]
        tasks = [asyncio.create_task(self._run_prompt(index, prompt)) for index, prompt in enumerate(prompts)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        for choice in sorted(self._choices):
            self._send(self._choices.pop(choice).joined())
            await asyncio.sleep(0)

    async def _run_prompt(self, index: int, prompt: Prompt | None) -> None:
        """Generate all the choices of one prompt, or of the messages."""
        call = self._call
        pieces, dropped = await asyncio.to_thread(_open_stream, self._model, call, prompt)
        info = None
        slot_tokens = []
        with self._slots.hold(call.slot) as slot:
            async with aclosing(pieces):
                async for piece in pieces:
                    if info is None:
                        info = await self._prompt_info(piece.prompt, dropped, slot)
                        slot_tokens = list(piece.prompt)
                        self._slots.fill(slot, call.salt, slot_tokens if _can_be_saved(call) else [])
                    if piece.choice == 0:
                        slot_tokens += piece.tokens
                    await self._deliver(self._served(piece, index, info))

    async def _deliver(self, piece: ServedPiece) -> None:
        if piece.prompt_info or not self._call.stream:
            await current_quota().acharge(_memory_of(piece))
        if self._call.stream:
            self._send(piece)
        else:
            self._choices[piece.choice].add(piece)
        if piece.logprobs_json:  # they may come faster than they are rendered, and other calls need this loop
            await asyncio.sleep(0)

    def _served(self, piece: Piece, prompt_index: int, info: PromptInfo) -> ServedPiece:
        call = self._call
        changes = {
            "choice": piece.choice + prompt_index * call.options.get("n", 1),
            "prompt": piece.prompt if call.with_prompt else [],
            "prompt_info": info if piece.prompt else None,
            "logprobs": [] if call.logprob_format else piece.logprobs,
            "logprobs_json": self._rendered(piece.logprobs),
            "usage": piece.usage and _with_positive_times(piece.usage),
            "parsed": None,
        }
        return ServedPiece(**vars(piece) | changes)

    def _rendered(self, scores: list[Logprob]) -> list[LogprobJson]:
        format = self._call.logprob_format
        return [logprobs.rendered(self._model.tokenizer, score, format) for score in scores] if format else []

    async def _prompt_info(self, prompt: list[int], dropped: int, slot: int) -> PromptInfo:
        info = PromptInfo(length=len(prompt), dropped_messages=dropped, slot=slot)
        if self._call.with_prompt:
            info.text = await asyncio.to_thread(self._model.detokenize, prompt, special=True)
        if self._call.score_prompt:
            async with self._scoring:
                info.logprobs = await self._prompt_logprobs(prompt)
        return info

    async def _prompt_logprobs(self, prompt: list[int]) -> list[LogprobJson]:
        tokenizer = self._model.tokenizer
        alternatives = self._call.options["logprobs"]
        logit_bytes = 4 * tokenizer.size * min(len(prompt), _LOGIT_ROWS)
        await current_quota().acharge(logit_bytes + _SCORE_BYTES * len(prompt) * (1 + alternatives))
        scores = await self._model.ascore(prompt, logprobs=alternatives)
        current_quota().charge(-logit_bytes)
        return [logprobs.unscored(tokenizer, prompt[0]), *await asyncio.to_thread(self._rendered, scores)]


class _WholeChoice:
    """Joins the pieces of one choice. It keeps only their contents, which take less memory than they do."""

    _first: ServedPiece
    _last: ServedPiece

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._reasoning: list[str] = []
        self._tool_calls: list[ToolCallDelta] = []
        self._tokens: list[int] = []
        self._logprobs: list[Logprob] = []
        self._logprobs_json: list[LogprobJson] = []

    def add(self, piece: ServedPiece) -> None:
        if not self._texts:
            self._first = piece
        self._last = piece
        self._texts.append(piece.text)
        self._reasoning.append(piece.reasoning)
        self._tool_calls += piece.tool_calls
        self._tokens += piece.tokens
        self._logprobs += piece.logprobs
        self._logprobs_json += piece.logprobs_json

    def joined(self) -> ServedPiece:
        """A tool call that was cut short is left out, since its text follows as content."""
        return replace(
            self._first,
            text="".join(self._texts),
            reasoning="".join(self._reasoning),
            tool_calls=[call for call in merged(self._tool_calls) if call.done],
            tokens=self._tokens,
            logprobs=self._logprobs,
            logprobs_json=self._logprobs_json,
            finish_reason=self._last.finish_reason,
            stop_text=self._last.stop_text,
            usage=self._last.usage,
        )


def token_ids(model: puna.Model, prompt: Prompt, *, parse_special: bool = True) -> list[int]:
    """A prompt that begins with text gets the model's special tokens around that text."""
    parts = [prompt] if isinstance(prompt, str) else prompt
    texts = [part for part in parts if isinstance(part, str)]
    rows = model.tokenizer.tokenize_many(texts, parse_special=parse_special)
    if parts and isinstance(parts[0], str):
        rows[0] = model.tokenizer.opening + rows[0] + model.tokenizer.closing
    tokenized = iter(rows)
    return [id_ for part in parts for id_ in (next(tokenized) if isinstance(part, str) else [part])]


def charge_for_rendering(call: Complete | Render, messages: list[Json] | None = None) -> None:
    if current_quota().large:
        texts = truncation.texts_in([call.messages if messages is None else messages, call.options])
        current_quota().charge(_RENDERED_BYTES * sum(map(len, texts)))


def has_images(call: Complete | Render) -> bool:
    """The dialects give content as a list of parts only where one is an image."""
    in_messages = any("images" in message or isinstance(message.get("content"), list) for message in call.messages)
    return in_messages or bool(call.options.get("images"))


def _can_be_saved(call: Complete) -> bool:
    """A slot cannot hold a call that stays out of the cache, nor one with images, which token ids do not describe."""
    return call.options.get("cache", True) and not has_images(call)


def _with_positive_times(usage: Usage) -> Usage:
    prompt_seconds = max(usage.prompt_seconds, _LEAST_SECONDS)
    completion_seconds = max(usage.completion_seconds, _LEAST_SECONDS)
    return replace(usage, prompt_seconds=prompt_seconds, completion_seconds=completion_seconds)


def _memory_of(piece: ServedPiece) -> int:
    info = piece.prompt_info or PromptInfo(length=0)
    scored = piece.logprobs_json + info.logprobs
    copied = len(piece.text) + len(info.text) + 8 * len(piece.prompt) + sum(len(token.json) for token in scored)
    return _PIECE_BYTES + _LOGPROB_BYTES * len(scored) + _JSON_COPIES * copied


def _open_stream(model: puna.Model, call: Complete, prompt: Prompt | None) -> tuple[AsyncGenerator[Piece, None], int]:
    """The model's pieces, and how many messages were dropped."""
    messages = _worth_rendering(model, call, prompt) if current_quota().large else call.messages
    options: Json = call.options | {"logit_bias": _biases(model, call.options.get("logit_bias", []))}
    options["cache_salt"] = call.salt
    options["interval"] = _SECONDS_BETWEEN_DELIVERIES
    if call.unlimited and model.defaults["max_tokens"] is not None:
        options["max_tokens"] = model.context
    if prompt is not None:
        return model.astream(prompt if isinstance(prompt, str) else token_ids(model, prompt), **options), 0
    if call.prefix_tokens:
        for_template = truncation.prompt_options(options)
        turn = model.chat_tokens(call.messages, **for_template)
        turn = turn[1:] if model.tokenizer.add_bos and turn[:1] == [model.tokenizer.bos] else turn
        rest = {name: options[name] for name in options.keys() - for_template}
        return model.astream(call.prefix_tokens + turn, **rest), 0
    if call.truncate_history:
        messages = truncation.truncate_history(model, messages, options)
    return model.achat_stream(messages, **options), len(call.messages) - len(messages)


def _worth_rendering(model: puna.Model, call: Complete, prompt: Prompt | None) -> list[Json]:
    """The messages of a large call that might fit. What is far too long and cannot be dropped is refused."""
    messages = call.messages
    if call.truncate_history:
        messages = truncation.without_distant_turns(model, messages, model.context)
    required = truncation.last_turn(messages) if call.truncate_history else messages
    texts = [prompt, *map(truncation.rendered_parts, required), *map(call.options.get, _PROMPT_TEXTS)]
    truncation.refuse_far_too_long(model, texts)
    charge_for_rendering(call, messages)
    return messages


def _biases(model: puna.Model, pairs: list[Any]) -> dict[int, float]:
    """A text stands for each of its tokens."""
    tokenized = iter(model.tokenizer.tokenize_many(key for key, _ in pairs if isinstance(key, str)))
    return {id_: bias for key, bias in pairs for id_ in (next(tokenized) if isinstance(key, str) else [key])}
