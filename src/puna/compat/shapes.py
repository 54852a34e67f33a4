"""Where llama-cpp-python's replies differ from those of the OpenAI dialect."""

from collections.abc import Iterable, Iterator

from puna.server.messages import Json

_COUNTS = ("prompt_tokens", "completion_tokens", "total_tokens")


def completions(replies: Iterable[Json], offset: int) -> Iterator[Json]:
    """`offset` is added to each token's place in the text. As there, the chunk that ends a stream has no text."""
    for reply in replies:
        (choice,) = reply["choices"]
        if logprobs := choice["logprobs"]:
            logprobs["text_offset"] = [offset + place for place in logprobs["text_offset"]]
        if "usage" in reply:
            yield _with_choice(reply, choice)
            continue
        if choice["text"] or logprobs:
            yield _with_choice(reply, choice | {"finish_reason": None})
        if choice["finish_reason"]:
            yield _with_choice(reply, choice | {"text": "", "logprobs": None})


def chat_completions(replies: Iterable[Json], forced_call: bool) -> Iterator[Json]:
    """A whole reply, or chunks. As there, the chunks of a forced tool call have every key, if only with None."""
    begun: dict[int, Json] = {}
    for reply in replies:
        (choice,) = reply["choices"]
        if "message" in choice:
            choice["message"].pop("refusal", None)
            choice["message"] |= _older_call(choice["message"])
        else:
            blank = dict.fromkeys(["role", "content", "function_call", "tool_calls"]) if forced_call else {}
            choice["delta"] = blank | _delta(choice["delta"], begun)
        for token in choice["logprobs"]["content"] if choice["logprobs"] else []:
            for entry in [token, *token["top_logprobs"]]:
                del entry["id"]
        yield _with_choice(reply, choice)


def _delta(delta: Json, begun: dict[int, Json]) -> Json:
    """Every part of a call repeats its id and name. `begun` gathers the first part of each."""
    if "role" in delta:
        return {"role": delta["role"]}
    for number, part in enumerate(delta.get("tool_calls", [])):
        first = begun.setdefault(part["index"], part)
        delta["tool_calls"][number] = first | {"function": first["function"] | part["function"]}
    return delta | _older_call(delta)


def _older_call(message: Json) -> Json:
    """The first tool call is also given as a function_call."""
    calls = message.get("tool_calls")
    return {"function_call": calls[0]["function"]} if calls and not calls[0].get("index") else {}


def _with_choice(reply: Json, choice: Json) -> Json:
    head = {name: reply[name] for name in ("id", "object", "created", "model")}
    usage = {"usage": {name: reply["usage"][name] for name in _COUNTS}} if "usage" in reply else {}
    return head | {"choices": [choice]} | usage
