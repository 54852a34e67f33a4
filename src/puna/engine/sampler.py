"""One choice's sampling settings, as the step descriptor wants them. The sampling itself is an operation."""

import hashlib
import math
import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.graph.random import uniform
from puna.graph.step import NONE, SAMPLING, SAMPLING_OPTIONS, Step
from puna.options.generation import Options, neutral_values
from puna.text import Tokenizer
from puna.validation import MAX_INT32

_GOLDEN = 0x9E3779B97F4A7C15
_FEW_CANDIDATES = 1024
_RIVALS = 8  # the likeliest tokens, against which a drafted one's confidence is measured
_DRY_HISTORY_A_TOKEN = 4096  # so much history can cost DRY as much as a token costs to prefill


class Tables(NamedTuple):
    """What all the choices of a request sample with. They can be slow to make, so the caller's thread does that."""

    bias_ids: NDArray[np.int32]
    bias_values: NDArray[np.float32]
    breakers: NDArray[np.uint8] | None  # for DRY

    @classmethod
    def of(cls, options: Options, tokenizer: Tokenizer) -> "Tables":
        banned = tokenizer.vocabulary.suppressed.union(tokenizer.end_tokens if options.ignore_eos else ())
        biases = options.logit_bias | dict.fromkeys(banned, -math.inf)
        with np.errstate(over="ignore"):  # too low a bias for float32 is a ban
            values = np.array(list(biases.values()), np.float32)
        breakers = _breakers(tokenizer, tuple(options.dry_breakers)) if options.dry_multiplier else None
        return cls(np.array(list(biases), np.int32), values, breakers)

    def without(self, token: int) -> "Tables":
        """These, with one more token banned."""
        others = self.bias_ids != token
        ids = np.append(self.bias_ids[others], np.int32(token))
        return self._replace(bias_ids=ids, bias_values=np.append(self.bias_values[others], np.float32(-math.inf)))


@lru_cache(maxsize=2)
def _breakers(tokenizer: Tokenizer, texts: tuple[str, ...]) -> NDArray[np.uint8]:
    """Whether each token holds any of some texts."""
    holds = re.compile(b"|".join(re.escape(text.encode(errors="replace")) for text in texts) or b"(?!)").search
    return np.array([bool(holds(tokenizer.piece(token))) for token in range(tokenizer.size)], np.uint8)


class Sampler:
    """Random numbers depend on the seed, the choice and the token's index alone."""

    def __init__(
        self, options: Options, tables: Tables, seed: int, choice: int, prompt: list[int], tokenizer: Tokenizer
    ) -> None:
        self._options = options
        self._key = int.from_bytes(hashlib.blake2b(f"{seed:x} {choice}".encode(), digest_size=8).digest())
        self._bias_ids, self._bias_values, self._breakers = tables
        self.top_logprobs = NONE if options.logprobs is None else min(options.logprobs, tokenizer.size)

        fields = {name: getattr(options, name) for name in SAMPLING_OPTIONS}
        fields |= {name: MAX_INT32 for name in ("repeat_last_n", "dry_last_n") if fields[name] < 0}
        fields |= neutral_values("truncation") if options.mirostat else {}
        fields |= {"sample": 1, "masked": 0, "biases": len(self._bias_ids), "reply_start": len(prompt)}
        fields |= {"surprise_limit": 2 * options.mirostat_tau, "top_logprobs": self.top_logprobs}
        fields["temperature"] *= options.temperature > 1e-6
        self.settings = np.array(tuple(fields[name] for name in SAMPLING.names or ()), SAMPLING)

        is_penalized = any(fields[name] != neutral for name, neutral in neutral_values("penalty").items())
        self._history = np.zeros(0, np.int32) if is_penalized else None
        # What a pick costs, in tokens of prefill.
        self.cost = float(not 0 < options.top_k <= _FEW_CANDIDATES or bool(options.logprobs)) / 2
        self.cost += bool(options.dry_multiplier) * len(prompt) / _DRY_HISTORY_A_TOKEN

    @property
    def allows_drafts(self) -> bool:
        """Mirostat's settings depend on the token before, so it takes one at a time."""
        return not self._options.mirostat

    def random(self, index: int) -> int:
        return (self._key + index * _GOLDEN) % 2**64

    def write(self, step: Step, run: int, tokens: list[int], draft: list[int]) -> None:
        step.sampling[run] = self.settings
        if biases := len(self._bias_ids):
            step.bias_ids[run, :biases] = self._bias_ids
            step.bias_values[run, :biases] = self._bias_values
        if self._breakers is not None:
            step.breakers[run] = self._breakers
        if self._history is not None:
            self._history = np.concatenate([self._history, np.array(tokens[len(self._history) :], np.int32)])
            step.history[run, : len(tokens)] = self._history
            step.history[run, len(tokens) : len(tokens) + len(draft)] = draft

    def observe(self, surprise: float) -> None:
        if self._options.mirostat:
            self.settings["surprise_limit"] -= self._options.mirostat_eta * (surprise - self._options.mirostat_tau)


class DraftSampler:
    """Shares a sampler's truncations and random numbers, so that a similar model tends to draw the same token."""

    def __init__(self, sampler: Sampler, shift: int) -> None:
        self._sampler = sampler
        self._shift = shift
        self._settings = sampler.settings.copy()
        self._temperature = float(self._settings["temperature"])
        self._rivals = _RIVALS if self._temperature else 0
        own = {"biases": 0, "masked": 0, "top_logprobs": self._rivals, **neutral_values("penalty")}
        for name, value in own.items():
            self._settings[name] = value

    def random(self, index: int) -> int:
        """The draft's tokens are `shift` places earlier than the main model's."""
        return self._sampler.random(index + self._shift)

    def write(self, step: Step, run: int, tokens: list[int], draft: list[int]) -> None:
        step.sampling[run] = self._settings

    def confidence(self, step: Step, row: int, index: int) -> float:
        """The probability of the picked token once the logits have the noise of its draw, which the model's get too."""
        token, logprob, _ = step.picks[row].item()
        if not self._rivals:
            return math.exp(logprob)
        count = min(self._rivals, step.bias_ids.shape[1])
        ids = np.append(step.top_ids[row, :count], token).astype(np.uint32)
        high, low = divmod(self.random(index), 2**32)
        noise = -np.log(-np.log(uniform(ids, np.uint32(low), np.uint32(high)) / 2**24))
        scores = np.append(step.top_logprobs[row, :count], logprob) + self._temperature * noise
        return 1 / (1 + float(np.exp(np.minimum(scores[ids != token] - scores[-1], 50)).sum()))
