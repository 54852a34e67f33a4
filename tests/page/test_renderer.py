"""The route that renders Markdown, and its child processes."""

import json
import subprocess
import sys
from contextlib import closing

import psutil
import pytest
from support.chat_page import page_server

from puna.errors import RequestError
from puna.server.page import renderer
from puna.server.page.tail import MAX_TEXT

# At each unclosed comment, the lexer searches all the rest for its end.
RUNAWAY = "/* " * 300_000


def test_the_server_itself_imports_no_renderer():
    script = (
        "import sys, puna.server.app; print(*{'markdown_it', 'latex2mathml', 'pygments.lexers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_rendering_needs_the_key_and_runs_in_a_child_of_low_priority(tmp_path):
    with page_server(tmp_path, "--api-key", "secret") as running:
        http = running.http
        body = {"tail": {"text": "*Hi*"}}
        http.refused(http.send("/page/render", body), [401])
        http.client.headers["Authorization"] = "Bearer secret"
        assert http.post("/page/render", body)["nodes"] == [["p", {}, [["em", {}, ["Hi"]]]]]
        (worker,) = [child for child in running.process.children() if child.cmdline()[-1].endswith("worker.py")]
        assert worker.nice() > running.process.nice()

        assert str(MAX_TEXT) in http.refused(http.send("/page/render", {"tail": {"text": "a" * (MAX_TEXT + 1)}}))
        assert "path" in http.refused(http.send("/page/render", {"tail": {"text": "a", "path": []}}))
        assert http.post("/page/render", {"tail": {"text": "a", "path": [3, 2, 1], "context": 9}})["nodes"] == []
        worker.kill()
        psutil.wait_procs([worker], timeout=0.2)
        assert http.post("/page/render", body)["nodes"]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(renderer, "MAX_SECONDS", 2.0)
    monkeypatch.setattr("puna.workers.PATIENCE", 60.0)
    workers = renderer._workers.__wrapped__()
    yield lambda text: renderer._render(workers, {"text": text, "plain": False})
    workers.close()


def test_code_whose_lexer_runs_away_is_shown_without_colours(impatient):
    answer = json.loads(impatient(f"```js\n{RUNAWAY}"))
    _, code = answer["nodes"][0][2]
    assert code[2] == [["code", {}, [RUNAWAY]]]
    assert answer["tail"]["plain"]


@pytest.mark.parametrize("references", [400, 20_000])
def test_a_short_text_cannot_make_a_huge_answer(references):
    workers = renderer._workers.__wrapped__()
    text = f"[a]: https://a.test/{'x' * 100_000}\n\n{'[a] ' * references}"
    with closing(workers), pytest.raises(RequestError, match="too much memory"):
        renderer._render(workers, {"text": text, "plain": False})


def test_a_text_that_takes_too_long_even_so_is_refused(impatient):
    with pytest.raises(RequestError, match="over 2 seconds"):
        impatient("[*a " * (MAX_TEXT // 4))
