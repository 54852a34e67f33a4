"""What the routes do with a template that is missing, switchable or slow."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support.serving import eventually, serving

import puna

STEERED = (
    "{% if spin %}{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}{% endif %}"
    "{% for m in messages %}{{ 'In small steps. ' if m.role == 'control' else m.content }}{% endfor %}"
    "{{ '<think>' if enable_thinking else '<think></think>' }}"
)
HELLO = [{"role": "user", "content": "The quick brown"}]


@pytest.fixture(scope="module")
def models(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("templates")
    puna.edit(model, folder / "steered.gguf", chat_template=STEERED)
    puna.edit(model, folder / "base.gguf", remove=["tokenizer.chat_template"])
    return str(folder / "steered.gguf"), str(folder / "base.gguf")


@pytest.fixture(scope="module")
def own_server(models):
    with serving(*models, "--threads", 1) as it:
        yield it


def replies(server, model, **more):
    """The reasoning and the text of a reply on each chat route."""
    body = {"model": model, "messages": HELLO, "stream": False} | more
    post = server.http.post
    openai = post("/v1/chat/completions", body | {"max_tokens": 6})["choices"][0]["message"]
    ollama = post("/api/chat", body | {"options": {"num_predict": 6}})["message"]
    blocks = {block["type"]: block for block in post("/v1/messages", body | {"max_tokens": 6})["content"]}
    return [
        (openai.get("reasoning_content", ""), openai["content"]),
        (ollama.get("thinking", ""), ollama["content"]),
        (blocks.get("thinking", {}).get("thinking", ""), blocks.get("text", {}).get("text", "")),
    ]


def template_workers(server):
    found = []
    for process in server.process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if any(Path(word).match("chat/worker.py") for word in process.cmdline()[-1:]):
                found.append(process)
    return found


def test_every_route_reasons_by_default(own_server, models):
    assert [(bool(reasoning), text) for reasoning, text in replies(own_server, models[0])] == [(True, "")] * 3


def test_every_route_continues_the_text_without_a_template(own_server, models):
    body = {"model": models[1], "prompt": HELLO[0]["content"], "stream": False}
    text = own_server.http.post("/v1/completions", body | {"max_tokens": 6})["choices"][0]["text"]
    assert replies(own_server, models[1]) == [("", text)] * 3
    assert own_server.http.post("/api/generate", body | {"options": {"num_predict": 6}})["response"] == text


def test_a_role_of_the_templates_own_passes_through_openais_route(own_server, models):
    body = {"model": models[0], "messages": [{"role": "control", "content": "steps"}, *HELLO]}
    assert own_server.http.post("/apply-template", body)["prompt"] == "In small steps. The quick brown<think>"


def test_a_killed_template_worker_is_a_status_to_retry(own_server, models):
    body = {"model": models[0], "messages": HELLO, "max_tokens": 1}
    own_server.http.post("/v1/chat/completions", body)
    workers = template_workers(own_server)
    spent = {worker: worker.cpu_times().user for worker in workers}
    with ThreadPoolExecutor(1) as pool:
        spinning = body | {"chat_template_kwargs": {"spin": True}}
        response = pool.submit(own_server.http.send, "/v1/chat/completions", spinning)
        [busy] = eventually(lambda: [worker for worker in workers if worker.cpu_times().user > spent[worker] + 0.05])
        busy.kill()
        assert response.result().status_code == 503
    own_server.http.post("/v1/chat/completions", body)


def test_a_newcomer_is_answered_while_many_renderings_spin(own_server, models):
    def all_ended():
        for worker in template_workers(own_server):
            with suppress(psutil.NoSuchProcess):
                worker.kill()
        return all(response.done() for response in responses)

    body = {"model": models[0], "messages": HELLO, "max_tokens": 1}
    spinning = body | {"chat_template_kwargs": {"spin": True}}
    with ThreadPoolExecutor(8) as pool:
        responses = [pool.submit(own_server.http.send, "/v1/chat/completions", spinning) for _ in range(8)]
        try:
            eventually(lambda: len(template_workers(own_server)) >= 3)
            own_server.http.post("/v1/chat/completions", body)
            assert not any(response.done() for response in responses)
        finally:
            eventually(all_ended)
