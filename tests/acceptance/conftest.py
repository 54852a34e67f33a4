"""Black-box tests of one server with real small models. They speak only HTTP, and any of them can run alone."""

import base64
import io
import math

import pytest
from support.serving import serving

CONTEXT = 1024
MODELS = {
    "chat": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "t5": "google/flan-t5-small",
    "vision": "HuggingFaceTB/SmolVLM-256M-Instruct",
}


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.real)


@pytest.fixture(scope="package")
def base_url(home):
    with serving(*MODELS.values(), "--context", CONTEXT, "--image-tokens", 64) as running:
        yield running.url


@pytest.fixture
def context_size():
    return CONTEXT


@pytest.fixture
def chat_model():
    return MODELS["chat"]


@pytest.fixture
def embed_model():
    return MODELS["embed"]


@pytest.fixture
def rerank_model():
    return MODELS["rerank"]


@pytest.fixture
def t5_model():
    return MODELS["t5"]


@pytest.fixture
def vision_model():
    return MODELS["vision"]


@pytest.fixture
def cosine():
    def measure(a, b):
        assert len(a) == len(b)
        return sum(x * y for x, y in zip(a, b)) / (math.hypot(*a) * math.hypot(*b))

    return measure


@pytest.fixture
def ask_image(server, vision_model):
    """Ask about a Pillow image, saved in the given format, and return the chat reply."""

    def ask(image, question, kind="PNG", save=None, **fields):
        file = io.BytesIO()
        image.save(file, kind, **(save or {}))
        url = f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
        body = {"model": vision_model, "messages": [{"role": "user", "content": content}], "temperature": 0}
        return server.post("/v1/chat/completions", {**body, **fields})

    return ask


@pytest.fixture
def colour_odds(ask_image):
    """The log-probabilities of the two likeliest first tokens when asked for the top colour."""

    def odds(image, kind="PNG", **save):
        reply = ask_image(image, "Which colour is on top?", kind, save, max_tokens=1, logprobs=True, top_logprobs=2)
        first = reply["choices"][0]["logprobs"]["content"][0]
        assert len(first["top_logprobs"]) == 2
        return {item["token"]: item["logprob"] for item in first["top_logprobs"]}

    return odds
