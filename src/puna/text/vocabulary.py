"""A model's vocabulary: its tokens, their types, and the roles of the special ones."""

import logging
import re
from enum import IntEnum

import numpy as np

from puna.errors import ModelFileError
from puna.gguf import Metadata

PREFIX = "tokenizer.ggml."
MAX_TOKEN_LENGTH = 4096

TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
# Some converters give the tokens that separate turns the user-defined type.
_CONTROL_SHAPE = re.compile(r"<[|｜].+[|｜]>|<start_of_turn>")
_MARKER_SHAPE = re.compile(TAG.pattern + "|｜.+｜")
# Gemma's vocabulary has these as user-defined tokens, yet they are ordinary text.
_HTML = re.compile(
    r"</?(a|b|i|s|u|h[1-6]|t[dhr]|t(able|head|body|foot)|caption|blockquote|strong|em|sub|sup|code|html|body|img"
    r"|span|ul|li|div|iframe|footer)>"
)
# Some converters leave these as normal tokens, as SentencePiece has them, and then no prompt could contain them.
_STRUCTURE_TEXTS = ("<start_of_turn>", "<start_of_image>", "<end_of_image>", "<|im_start|>", "<|im_sep|>")
# Files name one EOS token, but models stop on several. These end generation in any vocabulary that has them.
_END_TEXTS = frozenset(
    {
        *("</s>", "<eos>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~[", "<turn|>", "<|tool_response>"),
        *("<|end|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|endoftext|>", "<|end_of_text|>"),
        *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
        *("<end_of_turn>", "<end_of_utterance>", "<｜end▁of▁sentence｜>"),
    }
)
# So do the padding and the file separators of code models, known by these texts unless the file gives their ids.
_END_ROLES = {
    "eos": (),
    "eot": (),
    "eom": (),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}


class TokenType(IntEnum):
    """GGUF's token types."""

    UNDEFINED = 0
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Vocabulary:
    """Token texts as the file spells them.

    Special tokens are found whole, before text is cut into words. They are of three sorts, each a map from text to id:
    `controls` give a prompt its structure, `markers` such as <think> give a reply its structure, and `phrases`, such as
    a run of spaces, are ordinary text.
    """

    def __init__(self, metadata: Metadata, default_roles: dict[str, int]) -> None:
        self.tokens = metadata.texts(PREFIX + "tokens")
        size = len(self.tokens)
        if not 0 < max(map(len, self.tokens), default=0) <= MAX_TOKEN_LENGTH:
            raise damaged(f"it is empty or has a token of more than {MAX_TOKEN_LENGTH} characters")
        self.ids = dict(zip(self.tokens, range(size)))
        self.kinds = metadata.integers(
            PREFIX + "token_type", np.full(size, TokenType.NORMAL), low=0, high=max(TokenType)
        )
        self.scores = metadata.numbers(PREFIX + "scores", np.zeros(size))
        if not size == len(self.kinds) == len(self.scores):
            raise damaged(f"it has {size} tokens, {len(self.kinds)} token types and {len(self.scores)} scores")
        self.roles = {role: token for role, token in default_roles.items() if token < size} | _roles(metadata, size)
        never_written = metadata.integers(PREFIX + "suppress_tokens", None, low=0, high=size - 1)
        self.suppressed = frozenset(() if never_written is None else never_written.tolist())
        listed = metadata.integers(PREFIX + "eos_token_ids", None, low=0, high=size - 1)  # Ollama's key
        self.end_tokens = self._end_tokens().union(() if listed is None else listed.tolist())
        self.kinds[[self.ids[text] for text in _END_TEXTS if self.ids.get(text) in self.end_tokens]] = TokenType.CONTROL
        self.kinds[[self.ids[text] for text in _STRUCTURE_TEXTS if text in self.ids]] = TokenType.CONTROL

        self.controls = self.of_kind(TokenType.CONTROL) | self.of_kind(TokenType.UNKNOWN)
        self.markers: dict[str, int] = {}
        self.phrases: dict[str, int] = {}
        for text, token in self.of_kind(TokenType.USER_DEFINED).items():
            if _CONTROL_SHAPE.fullmatch(text) or token in self.end_tokens or token == self.roles.get("bos"):
                self.controls[text] = token
            elif _MARKER_SHAPE.fullmatch(text) and not _HTML.fullmatch(text):
                self.markers[text] = token
            else:
                self.phrases[text] = token
        self.reserved = self.controls | self.markers  # which users' text must not spell

    def of_kind(self, kind: TokenType) -> dict[str, int]:
        tokens = self.tokens
        return {tokens[token]: token for token in np.flatnonzero(self.kinds == kind).tolist() if tokens[token]}

    def end_token(self, role: str) -> int | None:
        """The token that has one of the roles which end a reply, if there is one."""
        return self.roles.get(role, next((self.ids[text] for text in _END_ROLES[role] if text in self.ids), None))

    def _end_tokens(self) -> frozenset[int]:
        texts = {text for text in _END_TEXTS if text in self.ids}
        if texts >= {"<|return|>", "<|call|>"} or texts >= {"<|flush|>", "<|calls|>"}:
            texts.discard("<|end|>")  # here it closes one of a reply's several messages
        if "<|tool_response>" in texts:
            texts.discard("</s>")  # here it is HTML
        for role, candidates in _END_ROLES.items():
            if role not in self.roles:
                texts.update(text for text in candidates if text in self.ids)
        return frozenset({self.ids[text] for text in texts} | {self.roles[r] for r in _END_ROLES if r in self.roles})


def _roles(metadata: Metadata, size: int) -> dict[str, int]:
    """The ids that the file gives to "bos", "eos" and the like, each checked against the vocabulary."""
    roles = {}
    for key in metadata:
        # Older converters wrote -1, signed or not, for a token that the model does not have.
        if not key.startswith(PREFIX) or not key.endswith("_token_id") or metadata.integer(key) in (-1, 2**32 - 1):
            continue
        role = key.removeprefix(PREFIX).removesuffix("_token_id")
        if metadata.integer(key) >= size and role not in ("bos", "eos"):  # such as a fine-tuning's padding
            logging.getLogger("puna").warning("the model's %s is past its vocabulary, and is not used", key)
        else:
            roles[role] = metadata.integer(key, low=0, high=size - 1)
    return roles


def damaged(cause: str) -> ModelFileError:
    return ModelFileError(f"the model's vocabulary is damaged: {cause}; download or convert the model again")
