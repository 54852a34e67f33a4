"""Log-probabilities as the HTTP APIs write them."""

from typing import Literal

import msgspec

import puna
from puna.server.messages import Json, LogprobJson

_LOWEST = -9999.0  # JSON has no infinity, and OpenAI writes this instead


def rendered(tokenizer: puna.Tokenizer, score: puna.Logprob, format: Literal["chat", "completions"]) -> LogprobJson:
    own = _entry(tokenizer, score.token, score.logprob)
    top = [_entry(tokenizer, token, logprob) for token, logprob in score.top.items()]
    if format == "chat":
        value = own | {"top_logprobs": top}
    else:  # they include the token itself, and where several have the same text, the likeliest stands
        value = {entry["token"]: entry["logprob"] for entry in [own, *reversed(top)]}
    return LogprobJson(text=own["token"], logprob=own["logprob"], json=msgspec.json.encode(value))


def unscored(tokenizer: puna.Tokenizer, token: int) -> LogprobJson:
    """For the first token of a prompt, which nothing predicts."""
    return LogprobJson(text=tokenizer.piece(token).decode(errors="replace"))


def _entry(tokenizer: puna.Tokenizer, token: int, logprob: float) -> Json:
    """As OpenAI's chat, Ollama and llama-server all write a token."""
    data = tokenizer.piece(token)
    return {"id": token, "token": data.decode(errors="replace"), "logprob": max(logprob, _LOWEST), "bytes": list(data)}
