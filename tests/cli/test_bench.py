import csv
import json
import socket

import pytest
from support.chat_server import DROP, HOLD, chat_server
from support.command import puna_command, refusal

from puna.errors import PunaError
from puna.workshop.bench import serving


@pytest.fixture
def mock():
    with chat_server() as server:
        yield server


def measure(mock, path="/v1", timeout=60):
    return serving.sweep(
        serving.TargetServer(mock.url + path, "m", None, timeout, False), [3], [2], tokens=5, requests=2
    )


def test_a_server_is_loaded_and_drawn(mock, tmp_path):
    mock.key = "secret"
    mock.script = [0.2, {"reasoning_content": "a"}, 0.01, "b"]
    flags = ["--streams", "1,3", "--requests", 2, "--tokens", 9, "--ignore-eos", "--api-key", "secret"]
    out, _ = puna_command(
        "bench", "m", "--url", f"{mock.url}/v1/", *flags, "--plot", tmp_path / "a.SVG", "--format", "json"
    )
    assert len(mock.requests) == 1 + 2 + 6 and mock.most_open <= 3
    assert len({request["messages"][0]["content"] for request in mock.requests}) == 9
    assert mock.requests[-1].items() >= {"model": "m", "max_tokens": 9, "ignore_eos": True}.items()
    lines = json.loads(out)["results"]
    assert [(x["streams"], x["failed"], x["read"], x["written"]) for x in lines] == [(1, 0, 11, 42), (3, 0, 11, 42)]
    for line in lines:  # only bounds that no slowness can break
        assert 200 <= line["first_p50"] <= line["first_p99"] <= line["whole_p99"]
        assert 0 < line["tokens/s"] <= line["streams"] * 42 / 0.2
    assert "Time to the first token" in (tmp_path / "a.SVG").read_text()


def test_events_are_counted_without_usage(mock, caplog):
    mock.usage = False
    (line,) = measure(mock)
    assert (line["read"], line["written"]) == (None, 2) and "no usage" in caplog.text


def test_failures_under_load_are_counted(mock, caplog):
    lines = serving.sweep(
        serving.TargetServer(mock.url + "/v1", "m", None, 60, False), [3], [1, 2], tokens=5, requests=2
    )
    assert next(lines)["failed"] == 0
    mock.status = 429
    assert next(lines).items() >= {"failed": 4, "tokens/s": 0, "first_p50": None}.items()
    assert "the queue is full" in caplog.text


@pytest.mark.parametrize(
    ("script", "options", "message"),
    [
        ([HOLD], {"timeout": 0.1}, "more than 0.1 seconds"),
        (["a", DROP], {}, "not a whole stream"),
        ([{"error": {"message": "no memory"}}], {}, "no memory"),
        ([{"content": 5}], {}, "Expected `str"),
        ([], {"path": ""}, "ends in /v1"),
    ],
)
def test_a_server_that_fails_at_once_is_explained(mock, script, options, message):
    mock.script = script
    with pytest.raises(PunaError, match=message):
        next(measure(mock, **options))


def test_refusals(mock):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "check the URL" in refusal(
            "bench", "m", "--url", f"http://127.0.0.1:{deaf.getsockname()[1]}", "--format", "json"
        )
    assert ".png or .svg" in refusal("bench", "m", "--url", mock.url, "--plot", "a.txt", "--format", "json")
    assert "--depth does not go with --url" in puna_command("bench", "m", "--url", mock.url, "--depth", 1, status=2)[1]
    assert "no case has the words" in refusal("bench", "--ops", "nothing")
    assert mock.requests == []


def test_operations_are_timed():
    out, _ = puna_command("bench", "--ops", "q8_0 matmul", "--prompt", "1,2", "--runs", 1, "--format", "csv")
    lines = list(csv.DictReader(out.splitlines()))
    assert [(line["case"], line["tokens"]) for line in lines] == [("MatMul Q8_0", "1"), ("MatMul Q8_0", "2")]
    for line in lines:  # a weight takes 34/32 bytes, and is read once for all tokens
        assert float(line["GB/s"]) * int(line["tokens"]) == pytest.approx(float(line["GMAC/s"]) * 34 / 32, 0.01, 0.02)
