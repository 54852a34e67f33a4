"""What the server and a model's process say to each other. Every dialect translates to and from these.

On the pipe, a message is four bytes of length and then MessagePack: the number of a call, and the call or one of its
results. None cancels a call, or ends its results. A third item may be the call's failure, or a size of memory that it
asks for.
"""

import os
import struct
from pathlib import Path
from typing import Any, Literal

import msgspec

from puna import errors
from puna.server.errors import InternalError
from puna.store import StoredModel
from puna.tool_calls import ToolCallDelta

Json = dict[str, Any]
Prompt = str | list[str | int]  # text, or text mixed with token ids

SLOTS = 64
LENGTH = struct.Struct("<I")


class _Message(msgspec.Struct, kw_only=True, omit_defaults=True):
    pass


class WorkerCall(_Message, tag=True):
    pass


class CacheCall(WorkerCall):
    """One that uses the prefix cache or the slots. The exchange fills in whose they are."""

    owner: int = 0  # the number of an API key
    cache_salt: str = ""

    @property
    def salt(self) -> str:
        """For the model. No salt that a client chooses gives that of another key."""
        return f"{self.owner} {self.cache_salt}" if self.owner or self.cache_salt else ""


class Fit(WorkerCall):
    """Gives the Footprint that Load would."""

    model: StoredModel
    settings: Json


class Load(Fit):
    lora: list[Json] | None = None  # as Adapters takes it


class Adapters(WorkerCall):
    """Gives the LoRA adapters as llama-server lists them, after giving them the scales in `lora`, if it is there."""

    lora: list[Json] | None = None


class Complete(CacheCall, kw_only=True):
    """Continues `prompts`, or else answers `messages`, with the options of the Python interface. Gives Events."""

    options: Json
    prompts: list[Prompt] = []
    messages: list[Json] = []
    stream: bool = False  # if not, each choice comes as one Event, in order
    earlier: list[int] = []  # tokens to put before the messages
    drop_turns: bool = False  # whether old turns may go to make room
    unlimited: bool = False  # whether the model's own max_tokens is lifted
    with_prompt: bool = False
    score_prompt: bool = False
    top_by_text: bool = False  # whether a token's alternatives are an object from texts to log-probabilities
    slot: int | None = None


class Render(WorkerCall):
    """Gives the prompt for some messages as a Start."""

    messages: list[Json]
    options: Json


class PoolingCall(WorkerCall):
    """What embedding and ranking share."""

    truncate: bool = False
    max_length: int | None = None  # it can only lower the model's limit
    prompt_name: str | None = None


class EmbedInputs(PoolingCall, kw_only=True):
    """Gives Vectors."""

    inputs: list[Prompt | Json]
    dimensions: int | None = None
    norm: int = 2  # the order of the norm that is made 1; 0 scales to 16 bits, and -1 not at all
    context: int | None = None  # in place of the model's limit, if the model can hold it


class Rerank(PoolingCall, kw_only=True):
    """Gives Scores."""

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
    """Gives the Status, without waiting for the engine."""


class LimitCache(WorkerCall):
    """Gives True once the KV cache is within so many bytes."""

    size: int


class Granted(WorkerCall):
    """No call of its own, but the answer to one that asked for memory."""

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
    | Granted
)


class ModelInfo(_Message):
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
    busy: bool = False  # whether the engine has work
    steps: int = 0
    overhead: float = 0  # the processor's seconds that have gone on answering calls like this one
    cache_used: int = 0
    cache_needs: list[int] = []  # of each sequence that runs or is next


class Token(_Message, gc=False):
    id: int
    data: bytes = b""
    logprob: float | None = None
    top: bytes = b"[]"  # its alternatives as JSON, since a reply may have millions, too many for the event loop

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")

    def spelled(self) -> Json:
        """As OpenAI's chat, Ollama and llama-server all write one."""
        return {"id": self.id, "token": self.text, "logprob": self.logprob, "bytes": list(self.data)}


class Start(_Message):
    """`tokens` and `text` are the prompt's, if asked for."""

    prompt_tokens: int
    tokens: list[int] = []
    text: str = ""
    logprobs: list[Token] = []
    dropped: int = 0  # messages
    slot: int = -1
    unused: list[str] = []  # the parts of schemas that are not enforced


class End(_Message):
    reason: Literal["stop", "length", "tool_calls"]
    stop_text: str | None
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    drafted_tokens: int
    prompt_seconds: float  # neither time is ever 0
    completion_seconds: float

    @property
    def read_tokens(self) -> int:
        return self.prompt_tokens - self.cached_tokens


class Event(_Message):
    """Some more of one choice. The choices of several prompts are numbered through."""

    choice: int = 0
    start: Start | None = None
    reasoning: str = ""
    text: str = ""
    calls: list[ToolCallDelta] = []
    tokens: list[int] = []
    logprobs: list[Token] = []
    end: End | None = None


class Embeddings(_Message):
    rows: list[bytes]  # little-endian float32
    tokens: int
    truncated: dict[int, int] = {}  # the tokens that were dropped, by the index of each text that was cut


class RerankScores(_Message):
    scores: list[float]
    tokens: int
    truncated: dict[int, int] = {}


_KINDS = {each for each in vars(errors).values() if isinstance(each, type)} - {errors.PunaError}


class Failure(_Message):
    kind: str
    message: str
    counts: list[int] = []  # of a ContextError

    @classmethod
    def of(cls, error: errors.PunaError) -> "Failure":
        counts = [error.tokens, error.context] if isinstance(error, errors.ContextError) else []
        kind = next((each for each in type(error).__mro__ if each in _KINDS), type(error))
        return cls(kind=kind.__name__, message=str(error), counts=counts)

    def error(self) -> errors.PunaError:
        return getattr(errors, self.kind, InternalError)(self.message, *self.counts)


def encode(number: int, body: object, note: Failure | int | None = None) -> bytes:
    data = msgspec.msgpack.encode((number, body, note), enc_hook=os.fsencode)
    return LENGTH.pack(len(data)) + data


def decode_call(data: bytes) -> tuple[int, AnyCall | None, None]:
    kind = tuple[int, AnyCall | None, None]
    return msgspec.msgpack.decode(data, type=kind, dec_hook=lambda _, name: Path(os.fsdecode(name)))


# A result stays undecoded until it reaches the caller, who knows its type.
decode_result = msgspec.msgpack.Decoder(tuple[int, msgspec.Raw, Failure | int | None]).decode
