"""`puna batch` on one machine."""

import asyncio
import json
import os
import subprocess

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response
from support.batches import chat, expected, read, texts, write
from support.command import COMMAND, puna_command, refusal
from support.serving import eventually
from support.tiny import long

import puna
from puna.batch import job, requests, results
from puna.batch.requests import Requests
from puna.batch.runner import BatchRunner
from puna.server.pool.loaded_model import LoadPreferences


@pytest.fixture(scope="module")
def path():
    return str(long("llama").gguf)


def test_each_line_gets_its_answer_or_its_error(path, tmp_path):
    good = [chat(1, path), chat(2, path)]
    other = {"method": "POST", "body": {"model": path, "max_output_tokens": 4, "input": "hi", "store": False}}
    routes = [
        {"custom_id": "text", "url": "/v1/completions", "body": {"model": path, "prompt": "a", "colour": 1}, "note": 2},
        other | {"custom_id": "response", "url": "/v1/responses"},
    ]
    bad = {
        "invalid_json_line": [b'{"custom_id": "cut', b'{"custom_id": "\xff"}', b'{"x":' + b"[" * 100_000],
        "invalid_request": [b"[]", chat(3, path) | {"url": "/api/pull"}, chat(4, path, stream=True)],
        "duplicate_custom_id": [good[0], good[0]],
        "mismatched_model": [chat(5, "another")],
        "missing_model": [chat(6, None)],
        "invalid_request_error": [chat(7, path, temperature=-1)],
        "context_length_exceeded": [chat(8, path, messages=[{"role": "user", "content": "x y " * 3000}])],
    }
    lines = [*good, *routes, *(line for some in bad.values() for line in some)]
    _, notes = puna_command("batch", write(tmp_path / "in", lines), "-o", tmp_path / "out", "--threads", 1, status=3)
    assert "16 results: 12 are errors" in notes and "the field body.colour has no effect" in notes
    written = read(tmp_path / "out")
    unused = {each["custom_id"]: each.get("unused_fields") for each in written}
    assert (unused["text"], unused["request-2"]) == (["note", "body.colour"], None)
    codes = sorted(each["error"]["code"] for each in written if each["error"])
    assert codes == sorted(code for code, some in bad.items() for _ in some)
    bodies = {each["custom_id"]: each["response"]["body"] for each in written if not each["error"]}
    Completion.model_validate(bodies.pop("text"))
    Response.model_validate(bodies.pop("response"))
    with puna.load(path, threads=1) as model:
        replies = {
            name: ChatCompletion.model_validate(body).choices[0].message.content for name, body in bodies.items()
        }
        assert replies == expected(model, good)


@pytest.mark.slow
def test_a_killed_job_resumes_with_no_result_lost_or_repeated(path, tmp_path):
    lines = [chat(i, max_tokens=1 + i % 90) for i in range(600)]
    output = tmp_path / "out"
    arguments = ["batch", write(tmp_path / "in", lines), "-o", output, "--model", path, "--threads", 1]
    with subprocess.Popen([*COMMAND, *map(str, arguments)]) as running:
        eventually(lambda: output.exists() and output.stat().st_size)
        running.kill()
    before = b"".join(output.read_bytes().splitlines(keepends=True)[:300])  # however late the signal came
    output.write_bytes(before + before[:50])  # as if it had died within a write
    puna_command(*arguments)
    assert output.read_bytes().startswith(before)
    with puna.load(path, threads=1) as model:
        replies = texts(output)
        assert len(replies) == len(lines) and expected(model, lines[::20]).items() <= replies.items()
    assert "600 were there before" in puna_command(*arguments)[1]


def test_a_line_that_ends_the_models_process_fails_alone_and_is_tried_again_on_resume(path, tmp_path, monkeypatch):
    lines = [chat(i, max_tokens=200) for i in range(7)]
    source = write(tmp_path / "in", lines)
    output = tmp_path / "out"
    post = BatchRunner._post

    async def fatal(self, request):
        if request.custom_id != "request-3":
            return await post(self, request)
        async with self._pool.use(self._model, LoadPreferences()) as loaded:
            psutil.Process(loaded.process._child.pid).suspend()  # so that no answer outruns the kill
            asyncio.get_running_loop().call_later(0.2, loaded.process.kill)
            return await post(self, request)

    def statuses():
        job.run(source, output, path, {"threads": 1}, lambda done, total: None)
        return sorted((each["custom_id"], each["response"]["status_code"] // 100) for each in read(output))

    with monkeypatch.context() as patch:
        patch.setattr(BatchRunner, "_post", fatal)
        assert statuses() == [(f"request-{i}", 5 if i == 3 else 2) for i in range(7)]
    answered = [each for each in read(output) if not each["error"]]
    output.chmod(0o600)
    assert statuses() == [(f"request-{i}", 2) for i in range(7)] and read(output)[:6] == answered
    assert os.name != "posix" or output.stat().st_mode & 0o777 == 0o600
    with puna.load(path, threads=1) as model:
        assert texts(output) == expected(model, lines)


def test_a_refused_line_is_answered_once_it_is_a_request_however_the_output_was_saved(path, tmp_path):
    arguments = ["batch", write(tmp_path / "in", [chat(1, path), chat(2, None)]), "-o", tmp_path / "out"]
    puna_command(*arguments, "--threads", 1, status=3)
    (tmp_path / "out").write_text((tmp_path / "out").read_text("utf-8"), "utf-16", newline="\r\n")
    assert "1 were there before" in puna_command(*arguments, "--threads", 1, "--model", path)[1]
    assert len(texts(tmp_path / "out")) == 2


def test_other_spellings_of_a_line_are_taken(tmp_path):
    changes = [{"custom_id": 7}, {"method": None}, {"method": "Post"}, {"url": "/chat/completions/"}]
    lines = [chat(i, "model") | change for i, change in enumerate(changes)] + [chat(9, "Model:latest")]
    *taken, last = Requests(write(tmp_path / "in", [*lines, chat(10) | {"method": "GET"}]), None)
    assert {(request.problem, request.url) for request in taken} == {(None, "/v1/chat/completions")}
    assert taken[0].custom_id == 7 and last.problem[0] == "invalid_request"


def test_a_job_that_cannot_start_says_why_and_harms_no_file(path, tmp_path):
    source = write(tmp_path / "in", [chat(1)])
    output = tmp_path / "out"
    assert "own files" in refusal("batch", source, "-o", source)
    assert "absent.gguf" in refusal("batch", source, "-o", output, "--model", tmp_path / "absent.gguf")
    assert "MiB are available" in refusal("batch", source, "-o", output, "--model", path, "--memory", "1M")
    assert not output.read_bytes()
    with results.resuming(output, set()):
        assert "another job" in refusal("batch", source, "-o", output)
    output.write_text("my notes")
    assert "no result of this input" in refusal("batch", source, "-o", output) and output.read_text() == "my notes"


def test_a_mended_line_loses_its_error_but_an_answer_is_never_dropped(tmp_path):
    source = write(tmp_path / "in", [chat(1), b"{"])
    output = tmp_path / "out"
    good, bad = Requests(source, None)
    with results.resuming(output, {good.id, bad.id}) as written:
        written.add(results.refusal(bad))
        written.add(results.answer(good, 200, b"{}"))
    whole = output.read_bytes()
    for size in range(len(whole)):
        output.write_bytes(whole[:size])
        with results.resuming(output, {good.id, bad.id}) as written:
            assert len(written.failed) == len(read(output)) == whole[: size + 1].count(b"\n")
    with results.resuming(output, {good.id}) as written:
        assert written.failed == {good.id: False} and len(read(output)) == 1
    with pytest.raises(puna.RequestError, match="no result of this input"), results.resuming(output, set()):
        pass


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b"\r"),
        lambda text: b"\n" + text.replace(b"\n", b" \t\n\n"),
        lambda text: text.rstrip(),
    ],
)
def test_files_as_editors_save_them_give_the_same_requests(saved, tmp_path):
    source = write(tmp_path / "in", [chat(1), json.dumps(chat(2, user="é\u2028"), ensure_ascii=False).encode()])
    clean = list(Requests(source, None))
    source.write_bytes(saved(source.read_bytes()))
    assert list(Requests(source, None)) == clean and not any(request.problem for request in clean)


def test_utf_16_needs_its_byte_order_mark(tmp_path):
    source = write(tmp_path / "in", [chat(1), chat(2)])
    clean = list(Requests(source, None))
    text = source.read_text()
    source.write_text(text, encoding="utf-16")
    assert list(Requests(source, None)) == clean
    for damaged in (text.encode("utf-16-le"), text.encode("utf-16")[:-1]):
        source.write_bytes(damaged)
        with pytest.raises(puna.RequestError, match="save it as UTF-8"):
            list(Requests(source, None))


def test_a_line_that_is_too_long_is_named(tmp_path, monkeypatch):
    source = tmp_path / "in"
    monkeypatch.setattr(requests, "MAX_BODY", 300)
    first, second = Requests(write(source, [chat(1, user="x" * 2000), chat(2)]), None)
    assert (first.problem[0], second.problem) == ("line_too_long", None)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(1, 200), st.integers(0, 20), st.binary(max_size=8).filter(lambda x: not set(x) & set(b"\r\n")))
def test_any_damage_to_a_line_leaves_one_request_or_one_error(tmp_path_factory, at, lost, added):
    line = json.dumps(chat(1)).encode()
    source = write(tmp_path_factory.getbasetemp() / "damaged", [chat(2), line[:at] + added + line[at + lost :]])
    first, second = Requests(source, "model")
    assert not first.problem and (second.problem or json.loads(second.body)["model"] == "model")
