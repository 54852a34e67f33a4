"""llama-cpp-python's `Llama`. docs/from-llama-cpp-python.md lists what differs."""

import math
import os
import random
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import puna
from puna.compat import embeddings, loading, shapes
from puna.compat.dialect import answers
from puna.compat.grammar import LlamaGrammar
from puna.errors import ContextError, RequestError, UnsupportedError
from puna.models.model_file import read_model_metadata
from puna.nn.batch import POOLINGS
from puna.server.dialects import openai
from puna.server.messages import Json
from puna.server.request_context import Handler

_RANDOM_SEEDS = (None, -1, 0xFFFFFFFF)
# Sampling runs in compiled code, which calls no Python. Each has the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {"tfs_z": (1,), "logits_processor": ([],), "stopping_criteria": ([],)}
_STATEFUL = ("generate", "eval", "sample", "scores", "eval_logits", "eval_tokens", "save_state", "load_state")


class Llama:
    """The arguments have that class's names, order and defaults. Threads may share it."""

    def __init__(
        self,
        model_path: str | os.PathLike[str],
        *,
        n_ctx: int | None = None,
        n_threads: int | None = None,
        n_gpu_layers: int | None = None,
        seed: int = 0xFFFFFFFF,
        vocab_only: bool = False,
        pooling_type: int = -1,
        last_n_tokens_size: int = 64,
        lora_path: str | None = None,
        lora_scale: float = 1.0,
        chat_format: str | None = None,
        chat_handler: object = None,
        type_k: int | None = None,
        type_v: int | None = None,
        **kwargs: Any,
    ) -> None:
        source = loading.find(model_path)
        self.model_path = os.fspath(model_path)
        self.chat_format = chat_format
        self.last_n_tokens_size = last_n_tokens_size
        self.verbose = kwargs.get("verbose", True)
        self._metadata = read_model_metadata(source.path)
        loading.check_keywords(kwargs, self._metadata)
        self._pooling_type = self._stated("pooling_type") if pooling_type < 0 else pooling_type
        self.set_seed(seed)
        self._loaded: puna.Model | None = None
        if not vocab_only:
            self._loaded = puna.load(
                source,
                context=loading.context(n_ctx, self._metadata),
                threads=min(n_threads, os.cpu_count() or 1) if n_threads and n_threads > 0 else None,
                device="cpu" if n_gpu_layers == 0 else "auto",
                adapters=loading.adapters(lora_path, lora_scale),
                kv_type=loading.kv_type(type_k, type_v),
                chat_template=loading.chat_template(chat_format),
                projector=loading.projector(chat_handler),
            )
        self._tokenizer = self._loaded.tokenizer if self._loaded else puna.load_tokenizer(source.path)

    @classmethod
    def from_pretrained(
        cls,
        repo_id: str,
        filename: str | None,
        additional_files: list[str] | None = None,
        local_dir: str | os.PathLike[str] | None = None,
        local_dir_use_symlinks: bool | str = "auto",
        cache_dir: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> Self:
        """Download from Hugging Face the one file that the pattern `filename` matches, and load it."""
        patterns = [filename or "*.gguf", *(additional_files or [])]
        return cls(loading.download(repo_id, patterns, local_dir=local_dir, cache_dir=cache_dir), **kwargs)

    def create_completion(
        self,
        prompt: str | list[int],
        suffix: str | None = None,
        max_tokens: int | None = 16,
        temperature: float = 0.8,
        top_p: float = 0.95,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        logprobs: int | None = None,
        echo: bool = False,
        stop: str | Sequence[str] | None = (),
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        repeat_penalty: float = 1.0,
        top_k: int = 40,
        stream: bool = False,
        seed: int | None = None,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        model: str | None = None,
        stopping_criteria: object = None,
        logits_processor: object = None,
        grammar: LlamaGrammar | None = None,
        logit_bias: dict[int, float] | None = None,
    ) -> Any:
        """A dict, or with `stream` an iterator of them."""
        request = self._request(locals())
        if isinstance(prompt, list) and any(isinstance(item, str | list) for item in prompt):
            raise RequestError("the prompt must be one text or one list of token ids")
        offset = len(prompt) if isinstance(prompt, str) and not echo else 0
        replies = shapes.completions(self._answers(openai.complete, openai.Completion, request), offset)
        return replies if stream else next(replies)

    __call__ = create_completion

    def create_chat_completion(
        self,
        messages: list[Json],
        functions: list[Json] | None = None,
        function_call: str | Json | None = None,
        tools: list[Json] | None = None,
        tool_choice: str | Json | None = None,
        temperature: float = 0.2,
        top_p: float = 0.95,
        top_k: int = 40,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        stream: bool = False,
        stop: str | Sequence[str] | None = (),
        seed: int | None = None,
        response_format: Json | None = None,
        max_tokens: int | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        repeat_penalty: float = 1.0,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        model: str | None = None,
        logits_processor: object = None,
        grammar: LlamaGrammar | None = None,
        logit_bias: dict[int, float] | None = None,
        logprobs: bool | None = None,
        top_logprobs: int | None = None,
    ) -> Any:
        """A dict, or with `stream` an iterator of them."""
        request = _with_newer_tools(self._request(locals()))
        forced_call = isinstance(request["tool_choice"], dict)
        request["parallel_tool_calls"] = not forced_call
        replies = shapes.chat_completions(self._answers(openai.chat, openai.Chat, request), forced_call)
        return replies if stream else next(replies)

    def _request(self, arguments: Json) -> Json:
        """The body for the dialect, whose fields have most of these arguments' names."""
        request = {name: value for name, value in arguments.items() if name != "self"}
        for name, neutral in _UNSUPPORTED.items():
            if request.pop(name, None) not in (None, *neutral):
                raise UnsupportedError(
                    f"puna does not support {name}; use stop, grammar or logit_bias, or leave a stream"
                )
        grammar = request.pop("grammar")
        if grammar is not None and not isinstance(grammar, LlamaGrammar):
            raise RequestError("grammar must be a LlamaGrammar from puna.compat")
        biases = request["logit_bias"] or {}
        request["logit_bias"] = {str(token): False if bias == -math.inf else bias for token, bias in biases.items()}
        request["max_tokens"] = max(request["max_tokens"] or -1, -1)
        request["mirostat"] = request.pop("mirostat_mode")
        request["model"] = request["model"] or self.model_path
        request["repeat_last_n"] = self.last_n_tokens_size
        request["seed"] = self._next_seed() if request["seed"] is None else request["seed"]
        return request | (grammar.fields if grammar else {})

    def _answers(self, handler: Handler, kind: type[openai.Request], request: Json) -> Iterator[Json]:
        try:
            yield from answers(self._model, handler, kind, request)
        except ContextError as error:  # scripts match on these words
            words = f"Requested tokens ({error.tokens}) exceed context window of {error.context}"
            raise ContextError(f"{words}; shorten the prompt or raise n_ctx", error.tokens, error.context) from error

    def create_embedding(self, input: str | list[str], model: str | None = None) -> Json:
        vectors, tokens = self.embed([input] if isinstance(input, str) else input, return_count=True)
        return {
            "object": "list",
            "data": [{"object": "embedding", "embedding": vector, "index": i} for i, vector in enumerate(vectors)],
            "model": model or self.model_path,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    def embed(
        self, input: str | list[str], normalize: bool = False, truncate: bool = True, return_count: bool = False
    ) -> Any:
        """A text's vector, or a list of them for a list. If the model states no pooling, each token has a vector."""
        if not 0 <= self._pooling_type < POOLINGS.index("rank"):
            raise UnsupportedError("pooling_type must be none, mean, cls or last; to rank, use puna.load(...).rerank")
        texts = [input] if isinstance(input, str) else input
        vectors, tokens = embeddings.embed(self._model, texts, POOLINGS[self._pooling_type], normalize, truncate)
        result = vectors[0] if isinstance(input, str) else vectors
        return (result, tokens) if return_count else result

    def tokenize(self, text: bytes | str, add_bos: bool = True, special: bool = False) -> list[int]:
        decoded = text.decode(errors="replace") if isinstance(text, bytes) else text
        return self._tokenizer.tokenize(decoded, add_special=add_bos, parse_special=special)

    def detokenize(self, tokens: Sequence[int], prev_tokens: object = None, special: bool = False) -> bytes:
        """As there, a leading space is dropped only after the opening token, so that pieces can be joined."""
        data = b"".join([self._tokenizer.piece(token, special=special) for token in tokens])
        return data.removeprefix(b" ") if len(tokens) and tokens[0] == self._tokenizer.bos else data

    def set_seed(self, seed: int) -> None:
        """Calls that state no seed each draw one from this."""
        self._seeds = random.Random(None if seed in _RANDOM_SEEDS else seed)

    def _next_seed(self) -> int:
        return self._seeds.getrandbits(31)

    def reset(self) -> None:
        """There is nothing to forget: a reply never depends on earlier calls."""

    def set_cache(self, cache: object) -> None:
        """The prefix cache is always on."""

    def close(self) -> None:
        if self._loaded:
            self._loaded.close()

    @cached_property
    def metadata(self) -> dict[str, str]:
        """As there, the values are texts and arrays are left out."""
        scalars = {key: x for key, x in self._metadata.items() if isinstance(x, str | int | float)}
        return {key: _spelled(value) for key, value in scalars.items()}

    def n_ctx(self) -> int:
        return self._model.context

    def n_embd(self) -> int:
        return self._stated("embedding_length")

    def n_vocab(self) -> int:
        return self._tokenizer.size

    def pooling_type(self) -> int:
        return self._pooling_type

    def token_bos(self) -> int:
        return -1 if self._tokenizer.bos is None else self._tokenizer.bos

    def token_eos(self) -> int:
        return -1 if self._tokenizer.eos is None else self._tokenizer.eos

    def token_nl(self) -> int:
        return (self._tokenizer.tokenize("\n") or [-1])[-1]

    def _stated(self, key: str) -> int:
        return self._metadata.integer(f"{self._metadata.text('general.architecture')}.{key}", 0)

    @property
    def _model(self) -> puna.Model:
        if self._loaded is None:
            raise RequestError("this Llama was made with vocab_only, so it can only tokenize")
        return self._loaded

    def __getattr__(self, name: str) -> Any:
        remedy = "; it keeps no position in a text, so use puna.load's stream, predict or save_state"
        raise AttributeError(f"puna's Llama has no {name}{remedy if name in _STATEFUL else ''}")


def _with_newer_tools(request: Json) -> Json:
    """That class answers `functions` as it answers `tools`."""
    if functions := request.pop("functions"):
        request["tools"] = [{"type": "function", "function": function} for function in functions]
    if call := request.pop("function_call"):
        request["tool_choice"] = call if isinstance(call, str) else {"type": "function", "function": call}
    return request


def _spelled(value: str | float) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:f}" if isinstance(value, float) else str(value)
