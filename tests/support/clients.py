"""Clients for the server at the fixture `base_url`."""

import http.client
import json
import time
from urllib.parse import urlsplit

import httpx
import pytest

TIMEOUT = 180


def describe(response):
    return f"{response.request.url.path} answered {response.status_code}: {response.text[:300]!r}"


def strict_json(raw):
    """Parse bytes as strict JSON: valid UTF-8, and no NaN or Infinity."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(raw.decode("utf-8"), parse_constant=refuse)


class Server:
    """A thin HTTP client whose methods also check the form of each reply."""

    def __init__(self, client):
        self.client = client

    def send(self, path, body, headers=None):
        """POST a dict (NaN allowed) or raw bytes, and return the unchecked response."""
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        return self.client.post(path, content=content, headers={"Content-Type": "application/json", **(headers or {})})

    def _accepted(self, path, body):
        response = self.send(path, body)
        assert response.status_code == 200, describe(response)
        return response

    def post(self, path, body):
        """The JSON reply to a request that must succeed."""
        return strict_json(self._accepted(path, body).content)

    def events(self, path, body):
        """The data of each server-sent event. The end marker comes back as "[DONE]"."""
        response = self._accepted(path, {**body, "stream": True})
        assert response.headers["content-type"].startswith("text/event-stream"), describe(response)
        data = [line[5:].strip() for line in response.content.splitlines() if line.startswith(b"data:")]
        events = ["[DONE]" if item == b"[DONE]" else strict_json(item) for item in data]
        errors = [event for event in events if isinstance(event, dict) and event.get("error")]
        assert not errors, f"error inside the stream: {errors[0]}"
        return events

    def lines(self, path, body):
        """The objects of an Ollama stream, which must end with its only `done` object."""
        response = self._accepted(path, {**body, "stream": True})
        lines = [strict_json(line) for line in response.content.splitlines() if line]
        assert lines and lines[-1].get("done"), f"the stream ended without done: {lines[-1:]}"
        assert not any(line.get("done") for line in lines[:-1])
        return lines

    def generate(self, path, body, stream=False):
        """Greedy (text, finish reason) from an OpenAI completion or chat route."""
        body = {"temperature": 0, **body}
        if stream:
            *chunks, end = self.events(path, body)
            assert end == "[DONE]", f"the stream ended with {end}"
        else:
            chunks = [self.post(path, body)]
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        pieces = [c.get("text") or (c.get("delta") or c.get("message") or {}).get("content") or "" for c in choices]
        return "".join(pieces), choices[-1]["finish_reason"]

    def tokenize(self, model, text, **fields):
        return self.post("/tokenize", {"model": model, "content": text, **fields})["tokens"]

    def refused(self, response, statuses=(400, 422)):
        """The message of a response that must be a JSON error with one of these statuses."""
        assert response.status_code in statuses, describe(response)
        assert "json" in response.headers.get("content-type", ""), f"error is not JSON: {describe(response)}"
        error = strict_json(response.content).get("error")
        message = error.get("message") if isinstance(error, dict) else error
        assert isinstance(message, str) and message, f"error has no message: {describe(response)}"
        return message

    def assert_answers(self, model):
        reply = self.post("/v1/completions", {"model": model, "prompt": "1 2 3", "max_tokens": 1, "temperature": 0})
        assert reply["usage"]["completion_tokens"] == 1

    def abandon(self, path, bodies, after):
        """Send the requests together, then close their sockets without reading."""
        url = urlsplit(str(self.client.base_url))
        connect = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        connections = [connect(url.netloc, timeout=10) for _ in bodies]
        try:
            for connection, body in zip(connections, bodies):
                connection.request(
                    "POST", url.path.rstrip("/") + path, json.dumps(body), {"Content-Type": "application/json"}
                )
            time.sleep(after)
        finally:
            for connection in connections:
                connection.close()


@pytest.fixture
def server(base_url):
    with httpx.Client(base_url=base_url, timeout=TIMEOUT, trust_env=False) as client:
        yield Server(client)


@pytest.fixture
def openai_client(base_url):
    import openai

    with openai.OpenAI(base_url=f"{base_url}/v1", api_key="unused", timeout=TIMEOUT, max_retries=0) as client:
        yield client


@pytest.fixture
def anthropic_client(base_url):
    import anthropic

    with anthropic.Anthropic(base_url=base_url, api_key="unused", timeout=TIMEOUT, max_retries=0) as client:
        yield client


@pytest.fixture
def ollama_client(base_url):
    import ollama

    with ollama.Client(host=base_url, timeout=TIMEOUT, trust_env=False) as client:
        yield client


@pytest.fixture
def lamp_schema():
    """Tool parameters so narrow that any constrained model finishes them in a few tokens."""
    return {
        "type": "object",
        "properties": {"on": {"type": "boolean"}},
        "required": ["on"],
        "additionalProperties": False,
    }


@pytest.fixture
def lamp_tool(lamp_schema):
    function = {"name": "set_lamp", "description": "Switch the lamp on or off.", "parameters": lamp_schema}
    return {"type": "function", "function": function}
