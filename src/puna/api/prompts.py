"""From what a caller gives to checked tokens that fit the model."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from puna.api.images import ANY_IMAGE, Attached, Images, listed
from puna.engine.engine import refuse_closed
from puna.engine.messages import TokenizedPrompt
from puna.errors import PunaError, RequestError
from puna.models.trace import DECODER, ENCODER, TracedModel
from puna.nn import Task
from puna.nn.batch import Framing
from puna.state.prefix_tree import shared_length
from puna.text import Tokenizer
from puna.text.infill import infill_prompt
from puna.validation import check_ids, check_length, checked

if TYPE_CHECKING:
    from puna.chat import Prompt
    from puna.chat.format import ChatFormat, ChatOptions, PreparedChat
    from puna.text.grammar.constraint import Constraint

Input = str | Sequence[int]
Messages = str | Sequence[Mapping[str, Any]]


class Prompts:
    def __init__(
        self,
        model: TracedModel,
        tokenizer: Tokenizer,
        context: int,
        chat_template: str | None,
        opening: Sequence[dict[str, Any]] = (),
    ) -> None:
        config = model.config
        self.tokenizer = tokenizer
        self.context = context
        self.task = model.task
        self.pooling = model.pooling
        self._source = chat_template or config.metadata.text("tokenizer.chat_template", None)
        self._tool_source = ""
        if self._source:
            from puna.chat.renderers import tool_template

            self._tool_source = tool_template(self._source, config.metadata)
        self._opening = opening
        self.diffusion = model.diffusion
        self.kv_type = model.layout.kv_type
        self._formats: dict[str, ChatFormat] = {}  # by source
        stated = config.metadata.text("tokenizer.chat_template.rerank", None) if self.task is Task.RERANK else None
        self.framing = model.framing or (Framing(stated) if stated else None)
        encoder = model.programs.get(ENCODER)
        self.width = encoder.result.width if encoder and encoder.result else 0  # of an embedding
        self.architecture = config.architecture
        self.unfused = model.unfused
        self.has_encoder = bool(encoder)
        self._lock = threading.Lock()
        self._closed = False
        self.images = Images(model.vision, context)
        self._wants_checkpoints = not model.layout.cuts_anywhere
        self._start: int | None = None  # the token that an encoder-decoder model's decoder begins with
        if encoder and DECODER in model.programs:
            self._start = config.count("decoder_start_token_id", tokenizer.bos or 0, low=0, high=tokenizer.size - 1)

    def require(self, task: Task) -> None:
        if self.task is not task:
            raise RequestError(f"this needs a model that {task.value}, but this one {self.task.value}")

    def ids(self, given: Input, what: str = "the prompt") -> list[int]:
        """Text gets the model's opening and closing tokens, and may spell its control tokens. Ids get nothing."""
        if isinstance(given, str):
            return self.fitting(self.tokenizer.tokenize(given, add_special=True, parse_special=True), what)
        ids = checked(given, list[int], "token ids")
        check_ids(ids, self.tokenizer.size, what)
        return self.fitting(ids, what)

    def fitting(self, ids: list[int], what: str) -> list[int]:
        check_length(ids, self.context, what)
        if not ids:
            raise RequestError(f"{what} is empty")
        return ids

    def illustrated(self, text: object, images: object, what: str = "the prompt") -> TokenizedPrompt:
        """A text with an image at each placeholder, or with all of them in front if it has none."""
        shown, attached = self.images.attach(listed(images))
        written = checked(text, str, "text to go with images").replace(ANY_IMAGE, shown.placeholder)
        if shown.placeholder not in written:
            written = shown.placeholder * len(shown.parts) + written
        parts = shown.filled(written, range(len(shown.parts)), self.tokenizer.reserved.split)
        ids, placeholders = attached.placed(
            self.tokenizer.opening + self.tokenizer.tokenize_parts(parts), self.tokenizer
        )
        return TokenizedPrompt(self.fitting(ids, what), placeholders=placeholders)

    def completion(self, prompt: Input, images: object = None) -> TokenizedPrompt:
        self.require(Task.GENERATE)
        if listed(images):
            return self.illustrated(prompt, images)
        empty = isinstance(prompt, str) and not prompt and self.tokenizer.bos is not None and self._start is None
        return self._text(self.ids([self.tokenizer.bos or 0] if empty else prompt))

    def scored(self, tokens: Input, source: Input | None, images: object = None) -> TokenizedPrompt:
        self.require(Task.GENERATE)
        if (source is None) != (self._start is None):
            raise RequestError("`source` is what an encoder-decoder model's encoder reads; only such a model needs it")
        if listed(images):
            return self.illustrated(tokens, images)
        return TokenizedPrompt(self.ids(tokens), [] if source is None else self.ids(source, "the source"))

    def predicted(self, tokens: Input) -> TokenizedPrompt:
        """A text each of whose tokens is to be scored from those before it."""
        if self.diffusion:
            raise RequestError("a diffusion model sees a whole text at once, so it cannot score one; use `logits`")
        return self.scored(tokens, None)

    def infill(self, prefix: object, suffix: object, middle: object = "", files: object = ()) -> TokenizedPrompt:
        self.require(Task.GENERATE)
        texts = checked([prefix, suffix, middle], tuple[str, str, str], "prefix, suffix or middle")
        ids = infill_prompt(self.tokenizer, *texts, checked(files, list[tuple[str, str]], "files"))
        return self._text(self.fitting(ids, "the prompt"))

    def exchange(
        self, messages: Messages, options: "ChatOptions", constraint: "Constraint | None"
    ) -> "tuple[PreparedChat, TokenizedPrompt]":
        messages, options, attached = self._with_images(messages, options)
        exchange = self.format(options).exchange(messages, options, constraint, checkpoints=self._wants_checkpoints)
        return exchange, self._conversation(exchange.prompt, attached)

    def opened(self, messages: Messages, options: "ChatOptions") -> "Prompt":
        """The prompt that `exchange` would give, whether or not it fits."""
        messages, options, attached = self._with_images(messages, options)
        prompt = self.format(options).opened(messages, options)
        return replace(prompt, tokens=attached.placed(prompt.tokens, self.tokenizer)[0])

    def _with_images(self, messages: Messages, options: "ChatOptions") -> "tuple[Messages, ChatOptions, Attached]":
        from puna.chat.images import take_images

        messages, images = take_images(messages, listed(options.images))
        shown, attached = self.images.attach(images) if images else (None, Attached())
        return messages, msgspec.structs.replace(options, images=shown), attached

    def history(self, messages: Messages) -> TokenizedPrompt:
        """The tokens that a conversation shares with any that goes on from it."""
        from puna.chat.format import ChatOptions

        messages, options, attached = self._with_images(messages, ChatOptions())
        turns = checked(messages, list[dict[str, Any]], "messages")
        chat = self.format()
        if turns[-1].get("role") != "assistant" or self._start is not None:
            return self._conversation(chat.prompt(turns, options, checkpoints=self._wants_checkpoints), attached)
        # Templates may write the last reply differently once another turn follows it.
        one, other = (chat.opened([*turns, {"role": "user", "content": text}], options) for text in "a1")
        shared = one.tokens[: shared_length(np.array(one.tokens), np.array(other.tokens))]
        return self._conversation(replace(one, tokens=shared), attached)

    def warm_up(self) -> None:
        """Start the template's process ahead of the first chat, which is where any fault in it is reported."""
        if self._source:
            with suppress(PunaError):
                self.format()

    def format(self, options: "ChatOptions | None" = None) -> "ChatFormat":
        from puna.chat import ChatTemplate
        from puna.chat.named import CONTINUATION

        self.require(Task.GENERATE)
        has_tools = options is not None and isinstance(options.tools, Sequence) and len(options.tools) > 0
        source = (self._tool_source if has_tools else "") or self._source or CONTINUATION
        with self._lock:
            if self._closed:
                refuse_closed()
            if source not in self._formats:
                template = ChatTemplate(source, self.tokenizer)
                from puna.chat.format import ChatFormat  # only now, while that process starts

                self._formats[source] = ChatFormat(template, self._opening)
            return self._formats[source]

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self.unfused = None  # it holds the files
        for each in self._formats.values():
            each.template.close()

    def _conversation(self, prompt: "Prompt", attached: Attached) -> TokenizedPrompt:
        # With no template to write it, an encoder's text gets its closing token here, as it does in `generate`.
        closing = self.tokenizer.closing if self._start is not None and not self._source else []
        ids, placeholders = attached.placed(self.fitting(prompt.tokens + closing, "the conversation"), self.tokenizer)
        return replace(self._text(ids, prompt.checkpoints), placeholders=placeholders)

    def _text(self, ids: list[int], checkpoints: tuple[int, ...] = ()) -> TokenizedPrompt:
        return (
            TokenizedPrompt(ids, checkpoints=checkpoints)
            if self._start is None
            else TokenizedPrompt([self._start], ids)
        )
