"""A model's own chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from puna.chat.images import PromptImages
from puna.chat.messages import INSTRUCTING, Json, checked_messages, checked_tools, checked_variables
from puna.chat.roles import Roles
from puna.chat.sandbox import Sandbox
from puna.chat.special_token_guard import Escaper, SpecialTokenGuard
from puna.errors import ModelFileError, RequestError
from puna.state.prefix_tree import shared_length
from puna.text import Tokenizer

MAX_SOURCE = 1 << 20
MAX_REQUEST = 1 << 24  # characters, as JSON; about four million tokens

_TOKEN_VARIABLES = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
    "sep_token": "seperator",
    "mask_token": "mask",
}
_RESERVED = {"messages", "tools", "add_generation_prompt", *_TOKEN_VARIABLES}
_READS_PARTS = re.compile(r"""\.text\b|["']text["']""")


@dataclass(frozen=True)
class Prompt:
    """A rendered conversation. Give the model `tokens`: `text` does not show which special tokens are only text.

    `checkpoints` are the ascending lengths of prefixes that later prompts are likely to share: up to the first message
    after the system prompt, and up to the generation prompt.
    """

    text: str
    tokens: list[int]
    checkpoints: tuple[int, ...] = ()


class ChatTemplate:
    """Renders conversations as transformers does, in a child process. Threads can share one."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        if len(source) > MAX_SOURCE:
            raise ModelFileError(f"the chat template has more than {MAX_SOURCE} characters; give the model another")
        self.source = source.removeprefix("\ufeff")
        self._sandbox = Sandbox(self.source)
        self.tokenizer = tokenizer
        vocabulary = tokenizer.vocabulary
        self.shield = SpecialTokenGuard(self.source, tokenizer)
        self._roles = Roles(self.source)
        self._join_parts = not _READS_PARTS.search(source)
        self._token_texts = {
            name: vocabulary.tokens[vocabulary.roles[role]]
            for name, role in _TOKEN_VARIABLES.items()
            if role in vocabulary.roles
        }

    def prompt(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
        checkpoints: bool = False,
    ) -> Prompt:
        """Render and tokenize a conversation. Finding its `checkpoints` takes up to two more renderings."""
        conversation = self.checked(messages)
        definitions = checked_tools(tools)
        return self.render(conversation, definitions, add_generation_prompt, variables, checkpoints=checkpoints)

    def checked(self, messages: object) -> list[Json]:
        return checked_messages(messages, self._roles, join_parts=self._join_parts)

    def text(self, messages: list[Json], tools: list[Json] | None, opens_reply: bool, variables: Json) -> str:
        """Render puna's own messages, which need neither checking nor escaping."""
        job = {"messages": messages, "tools": tools, "add_generation_prompt": opens_reply, "documents": None}
        return self._sandbox.render(job | self._token_texts | variables, "", 0)

    def render(
        self,
        conversation: list[Json],
        definitions: list[Json] | None,
        add_generation_prompt: bool,
        variables: Mapping[str, Any] | None,
        *,
        checkpoints: bool = False,
        seal: str = "",
        cut_at: str | None = None,
        images: PromptImages | None = None,
    ) -> Prompt:
        """Like `prompt`, for messages that are already checked. A token between two `seal`s stays a special token."""
        options = checked_variables(variables, _RESERVED)
        request = json.dumps([conversation, definitions, options], ensure_ascii=False)
        if len(request) > MAX_REQUEST:
            raise RequestError(f"the conversation has more than {MAX_REQUEST} characters; shorten it")

        escaper = Escaper(self.shield, request, seal)
        escaped = [escaper.message(message, self._roles.stem(message["role"])) for message in conversation]
        shared = {"documents": None, "tools": escaper.value(definitions), **self._token_texts}
        shared |= {name: escaper.option(value) for name, value in options.items()}

        def render(turns: list[Json], opens_reply: bool) -> Prompt:
            shown, order = images.for_template(turns, self._shows(images.placeholder)) if images else (turns, [])
            job = shared | {"messages": shown, "add_generation_prompt": opens_reply}
            rendered = self._sandbox.render(job, escaper.stand_ins, len(request))
            if cut_at and turns is escaped:
                if cut_at not in rendered:
                    raise RequestError("the chat template does not show the last message, so it cannot be continued")
                rendered = rendered.partition(cut_at)[0]
            parts = images.filled(rendered, order, escaper.parts) if images else escaper.parts(rendered)
            tokens = self.tokenizer.tokenize_parts(parts)
            return Prompt(escaper.unescape(rendered), self._opened(tokens, rendered))

        prompt = render(escaped, add_generation_prompt)
        if not checkpoints:
            return prompt
        counts = set()
        for turns in _checkpoint_variants(escaped, bool(definitions)):
            with suppress(RequestError):  # a checkpoint only saves time, and the template may refuse this variation
                counts.add(shared_length(np.array(prompt.tokens), np.array(render(turns, False).tokens)))
        return Prompt(prompt.text, prompt.tokens, tuple(sorted(counts - {0})))

    def close(self) -> None:
        """End the child process."""
        self._sandbox.close()

    def _shows(self, placeholder: str) -> bool:
        """Whether the template writes this placeholder for an image part."""
        message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}
        try:
            return self.text([message], None, True, {}).count(placeholder) == 1
        except (RequestError, ModelFileError):
            return False

    def _opened(self, tokens: list[int], text: str) -> list[int]:
        """The tokens with exactly one BOS token, if the model expects it or the template wrote it."""
        bos = self.tokenizer.bos
        if tokens[:2] == [bos, bos]:
            return tokens[1:]
        if bos is not None and self.tokenizer.add_bos and not text.lstrip().startswith(self._token_texts["bos_token"]):
            return [bos, *tokens]
        return tokens


def _checkpoint_variants(messages: list[Json], has_tools: bool) -> list[list[Json]]:
    """Variations of a conversation, whose prompts diverge from its own at the checkpoints."""
    system = next((i for i, turn in enumerate(messages) if turn["role"] not in INSTRUCTING), len(messages))
    # Many templates write the system prompt only along with a user's message.
    other = [*messages[:system], {"role": "user", "content": "\ufffd"}]
    return [other, messages] if system or has_tools else [messages]
