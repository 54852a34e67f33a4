"""Long texts to embed or rank: each route's default, each API's way to ask for cutting, and what the reply says."""

import json

import numpy as np
import pytest
from support.command import puna_command
from support.sentences import LIMIT, LONG, PROMPTS, SHORT, sentence_folder
from support.serving import serving

import puna


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    parent = tmp_path_factory.mktemp("sentences")
    return str(sentence_folder(parent, "bert", prompts=PROMPTS)), str(sentence_folder(parent, "bert-reranker"))


@pytest.fixture(scope="module")
def http(folders):
    """The context is a chat model's, which must not lift the others' limits."""
    with serving(*folders, "--threads", 1, "--context", 4096) as running:
        yield running.http


@pytest.fixture(scope="module")
def direct(folders):
    with puna.load(folders[0]) as embedder, puna.load(folders[1]) as ranker:
        yield embedder, ranker


def _report(result):
    return [{"index": index, "dropped_tokens": count} for index, count in result.truncated.items()]


@pytest.mark.parametrize(
    "asking", [{"truncate": True}, {"truncate": "END"}, {"truncation": True}, {"truncate_prompt_tokens": -1}]
)
def test_every_spelling_cuts_and_says_so(http, folders, direct, asking):
    vectors = direct[0].embed([SHORT, LONG], truncate=True)
    reply = http.post("/v1/embeddings", {"input": [SHORT, LONG], **asking})
    assert np.array([item["embedding"] for item in reply["data"]]) == pytest.approx(np.asarray(vectors), abs=1e-6)
    assert reply["truncated"] == _report(vectors) != [] and reply["usage"]["prompt_tokens"] == vectors.tokens
    listed = http.post("/embedding", {"content": [SHORT, LONG], **asking})
    assert [item.get("dropped_tokens") for item in listed] == [None, vectors.truncated[1]]
    scores = direct[1].rerank("sky", ["blue", LONG], truncate=True)
    reply = http.post("/v1/rerank", {"model": folders[1], "query": "sky", "documents": ["blue", LONG], **asking})
    assert {each["index"]: each["relevance_score"] for each in reply["results"]} == dict(enumerate(scores.tolist()))
    assert reply["truncated"] == _report(scores) != []


def test_only_ollamas_newer_route_cuts_unasked(http, folders, direct):
    embedder = {"model": folders[0]}
    for path, body in [
        ("/v1/embeddings", {"input": LONG}),
        ("/v1/embeddings", {"input": LONG, "truncate": "NONE"}),
        ("/embedding", {"content": LONG}),
        ("/api/embed", embedder | {"input": LONG, "truncate": False}),
        ("/api/embeddings", embedder | {"prompt": LONG}),
        ("/v1/rerank", {"model": folders[1], "query": "sky", "documents": [LONG]}),
    ]:
        assert str(LIMIT) in http.refused(http.send(path, body))
    assert "truncation_side" in http.refused(http.send("/v1/embeddings", {"input": LONG, "truncation_side": "left"}))
    expected = _report(direct[0].embed(LONG, truncate=True))
    assert http.post("/api/embed", embedder | {"input": LONG})["truncated"] == expected
    assert http.post("/api/embeddings", embedder | {"prompt": LONG, "truncate": True})["truncated"] == expected
    assert "truncated" not in http.post("/api/embed", embedder | {"input": SHORT})


def test_a_length_lifts_the_limit_only_if_it_was_meant_for_the_model(http, folders, direct):
    def read(num_ctx):
        body = {"model": folders[0], "input": LONG, "options": {"num_ctx": num_ctx}}
        return http.post("/api/embed", body)["prompt_eval_count"]

    whole = len(direct[0].embed_tokens(LONG))
    assert [read(num_ctx) for num_ctx in (128, 8192, 10, 0)] == [whole, LIMIT, 10, LIMIT]
    for asked, kept in [(10, 10), (100, LIMIT)]:
        reply = http.post("/v1/embeddings", {"input": LONG, "truncate_prompt_tokens": asked})
        assert reply["usage"]["prompt_tokens"] == kept
    body = {"model": folders[1], "query": "a", "documents": ["a b c d"], "max_tokens_per_doc": 1}
    assert http.post("/v1/rerank", body)["truncated"] == [{"index": 0, "dropped_tokens": 3}]
    with serving(folders[0], "--threads", 1, "--context", 128) as longer:
        assert longer.http.post("/v1/embeddings", {"input": LONG})["usage"]["prompt_tokens"] == whole


def test_a_prompt_is_picked_by_name(http, folders, direct):
    expected = pytest.approx(direct[0].embed(PROMPTS["query"] + SHORT)[0], abs=1e-6)
    body = {"model": folders[0], "input": SHORT, "prompt_name": "query"}
    assert http.post("/v1/embeddings", body)["data"][0]["embedding"] == expected
    assert http.post("/api/embed", body)["embeddings"][0] == expected


def test_ollamas_routes_refuse_text_that_they_would_lose(http, folders):
    assert "/api/embed" in http.refused(http.send("/api/embeddings", {"model": folders[0], "input": ["a", "b"]}))
    assert "only one" in http.refused(http.send("/api/embed", {"model": folders[0], "input": "a", "prompt": "b"}))


def test_a_batch_line_asks_for_itself(folders, direct, tmp_path):
    bodies = {"cut": {"input": LONG, "truncate": True}, "whole": {"input": LONG}}
    lines = [{"custom_id": name, "method": "POST", "url": "/v1/embeddings", "body": x} for name, x in bodies.items()]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = ["--model", folders[0], "-o", tmp_path / "out.jsonl", "--threads", 1]
    puna_command("batch", tmp_path / "in.jsonl", *flags, status=3)
    results = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    responses = {result["custom_id"]: result["response"] for result in results}
    assert responses["cut"]["body"]["truncated"] == _report(direct[0].embed(LONG, truncate=True))
    assert responses["whole"]["status_code"] == 400
