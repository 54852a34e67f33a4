"""The calls that a model's worker answers, and their results. Every dialect translates to and from these.

Calls hold text and messages, since templates and the tokenizer run in the worker. It turns them into the requests of
`puna.engine.messages`, which hold tokens. `puna.rpc` carries them.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from puna.results import Piece
from puna.store import StoredModel

Json = dict[str, Any]
Prompt = str | list[str | int]  # text, or text mixed with token ids

SLOTS = 64  # llama-server's slots, for each API key


class _Message(msgspec.Struct, kw_only=True, omit_defaults=True):
    pass


class WorkerCall(_Message, tag=True):
    pass


class CacheCall(WorkerCall):
    """A call that uses the prefix cache or the slots. The request's context fills in whose they are."""

    owner: int = 0  # the number of an API key
    cache_salt: str = ""

    @property
    def salt(self) -> str:
        """For the model. No salt that a client chooses gives that of another key."""
        return f"{self.owner} {self.cache_salt}" if self.owner or self.cache_salt else ""


class Fit(WorkerCall):
    """Gives the ModelInfo that Load would."""

    model: StoredModel
    settings: Json


class Load(Fit):
    """Loads the one model of this worker. Gives its ModelInfo."""

    lora: list[Json] | None = None  # as Adapters takes it


class Adapters(WorkerCall):
    """Gives the LoRA adapters as llama-server lists them, after giving them the scales in `lora`, if it is there."""

    lora: list[Json] | None = None


class Complete(CacheCall, kw_only=True):
    """Continues `prompts`, or else answers `messages`, with the options of the Python interface. Gives ServedPieces."""

    options: Json
    prompts: list[Prompt] = []
    messages: list[Json] = []
    stream: bool = False  # if not, each choice comes as one piece, in order
    prefix_tokens: list[int] = []  # to put before the messages
    truncate_history: bool = False  # whether old turns may be dropped to make room
    unlimited: bool = False  # whether the model's own max_tokens is lifted
    with_prompt: bool = False  # whether the prompt's tokens and text come back
    score_prompt: bool = False  # whether its log-probabilities do
    logprob_format: Literal["chat", "completions"] | None = "chat"  # None leaves them in `Piece.logprobs`
    slot: int | None = None


class Render(WorkerCall):
    """Applies the chat template. Gives a PromptInfo."""

    messages: list[Json]
    options: Json


class PoolingCall(WorkerCall):
    """What embedding and ranking share."""

    truncate: bool = False
    max_length: int | None = None  # it can only lower the model's limit
    prompt_name: str | None = None


class EmbedInputs(PoolingCall, kw_only=True):
    """Gives Embeddings."""

    inputs: list[Prompt | Json]
    dimensions: int | None = None
    norm: int = 2  # the order of the norm that is made 1; 0 scales to 16 bits, and -1 not at all
    context: int | None = None  # in place of the model's limit, if the model can hold it


class Rerank(PoolingCall, kw_only=True):
    """Gives RerankScores."""

    query: str | Json
    documents: list[str | Json]
    max_document_length: int | None = None


class Tokenize(WorkerCall):
    """Gives the items of a JSON list, many at a time as bytes: ids, or objects with each id's piece if `spelled`."""

    text: str
    add_special: bool
    parse_special: bool
    spelled: bool = False


class Detokenize(WorkerCall):
    tokens: list[int]


class BusySlots(CacheCall):
    """Gives the numbers of the slots that are in use."""


class SaveSlot(CacheCall, kw_only=True):
    """Gives a count of tokens, as the next two do."""

    slot: int
    path: Path


class EraseSlot(CacheCall, kw_only=True):
    slot: int


class RestoreSlot(CacheCall, kw_only=True):
    path: Path


class GetStatus(WorkerCall):
    """Gives the WorkerStatus, without waiting for the engine."""


class LimitCache(WorkerCall):
    """Gives True once the KV cache is within so many bytes."""

    size: int


AnyCall = (
    Fit
    | Load
    | Adapters
    | Complete
    | Render
    | EmbedInputs
    | Rerank
    | Tokenize
    | Detokenize
    | BusySlots
    | SaveSlot
    | EraseSlot
    | RestoreSlot
    | GetStatus
    | LimitCache
)


class ModelInfo(_Message):
    """The memory that a model takes, and what the dialects need to know of it."""

    size: int  # in bytes, with one full sequence
    context: int
    wanted_context: int
    mapped: bool
    fixed: int = 0  # all that it takes of this machine's memory besides its KV cache
    cache: int = 0  # for one full sequence
    cache_budget: int = 0  # the most that its KV cache can take, if it can be resized
    on_gpus: int = 0  # more bytes
    uses_cpu: bool = True
    defaults: Json = {}  # of the options, once it is loaded
    sees: bool = False
    left_out: tuple[str, ...] = ()  # as in the plan


class WorkerStatus(_Message):
    """What the supervisor polls. Sizes are in bytes."""

    busy: bool = False  # whether the engine has work
    steps: int = 0
    overhead: float = 0  # the processor's seconds that have gone on answering calls like this one
    cache_used: int = 0
    cache_needs: list[int] = []  # of each sequence that runs or is next


class LogprobJson(_Message, gc=False):
    """A `Logprob` as an HTTP API writes it.

    The worker renders these, since it has the tokenizer, and a reply may have millions of alternatives, which are too
    many for the server's event loop. `json` is the token's whole entry in the format "chat", and only its alternatives
    in the format "completions".
    """

    text: str
    logprob: float | None = None  # the first token of a prompt has none
    json: bytes = b"null"


class PromptInfo(_Message):
    """What the worker made of a prompt. Its `text` and `logprobs` are there if the call asked for them."""

    length: int  # in tokens
    text: str = ""
    logprobs: list[LogprobJson] = []
    dropped_messages: int = 0
    slot: int = -1


@dataclass(frozen=True)
class ServedPiece(Piece):
    """A piece with what only the worker can add for an HTTP API. The choices of several prompts are numbered through.

    `parsed` is left out, since it may be any Python object. Neither time in `usage` is 0, since clients divide by them.
    """

    prompt_info: PromptInfo | None = None  # in the first piece of each choice
    logprobs_json: list[LogprobJson] = field(default_factory=list)


class Embeddings(_Message):
    rows: list[bytes]  # little-endian float32
    tokens: int
    truncated: dict[int, int] = {}  # the tokens that were dropped, by the index of each text that was cut


class RerankScores(_Message):
    scores: list[float]
    tokens: int
    truncated: dict[int, int] = {}
