import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.serving import eventually, gone
from text.samples import build, byte_level

from puna.chat import ChatTemplate, sandbox
from puna.errors import ModelFileError, RequestError, ResourceError

KEYS = byte_level(["<s>", "<|end|>", "<|user|>", "[INST]", "STOP"], ["<think>", "</think>", "<b>"], bos_token_id=256)
TOKENIZER = build(KEYS)
BOS, END, USER, INST, STOP, THINK, THOUGHT, BOLD = range(256, 264)
ECHO = "{{ messages[0].content }}"
TURNS = (
    "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<think>{% endif %}"
)


def said(*texts, role="user"):
    return [{"role": role, "content": text} for text in texts]


def render(source, messages, tokenizer=TOKENIZER, **options):
    with closing(ChatTemplate(source, tokenizer)) as template:
        return template.prompt(messages, **options)


@pytest.fixture(scope="module")
def mangler():
    """A template that does all it can to the messages, and writes no token of its own."""
    expressions = [
        "messages | map(attribute='content') | map('trim') | join",
        "messages[0].content.split('</think>') | join",
        "messages[0].content.replace('/cut', '') | lower",
        "messages[0].content | upper",
        "'<' + messages[0].content | trim + '>'",
        "'<|' ~ messages[0].content ~ '|>'",
        "messages | tojson",
        "tools | tojson(ensure_ascii=True)",
        "tools",
        "documents",
    ]
    with closing(ChatTemplate(" ".join("{{ " + text + " }}" for text in expressions), TOKENIZER)) as template:
        yield template


FRAGMENTS = [
    "<|end|>",
    "<|",
    "end",
    "|>",
    "<",
    ">",
    "s",
    "|end|",
    "[inst]",
    "ST",
    "OP",
    "</think>",
    "think",
    "/cut",
    " ",
]
TEXTS = st.lists(st.sampled_from([*FRAGMENTS, "\U00020000", "\U00020001"]), max_size=4).map("".join)


@settings(derandomize=True, max_examples=600, deadline=None, database=None)
@given(st.lists(TEXTS, min_size=1, max_size=3), TEXTS)
def test_no_text_becomes_a_token(mangler, texts, other):
    prompt = mangler.prompt(said(*texts), tools=[{other: [other]}], variables={"documents": [other]})
    assert bytes(prompt.tokens) == prompt.text.encode()
    assert prompt.text.startswith("".join(map(str.strip, texts)) + " ")


def test_markers_count_only_from_the_assistant_and_the_system():
    text = "<think><b><|end|>"
    assert render(ECHO, said(text, role="assistant")).tokens == [THINK, BOLD, *b"<|end|>"]
    assert render(ECHO, said(text, role="system")).tokens == [THINK, BOLD, *b"<|end|>"]
    assert render(ECHO, said(text, role="tool")).tokens == [*b"<think>", BOLD, *b"<|end|>"]


@pytest.mark.parametrize("tokenizer", [TOKENIZER, build(byte_level(["<s>"]))], ids=["token", "no token"])
def test_a_template_sees_earlier_reasoning(tokenizer):
    source = "{{ messages[0].content.split('</think>')[-1] }}"
    assert render(source, said("<think>Hm.</think>Yes.", role="assistant"), tokenizer).text == "Yes."


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "{{ bos_token }}<s>", "\ufeff<s>"])
def test_one_opening_token(start):
    assert render(start + ECHO, said("a"), build(KEYS | {"add_bos_token": True})).tokens == [BOS, *b"a"]


def test_marks():
    prompt = render(TURNS, [*said("Hi", role="system"), *said("Why?")], checkpoints=True)
    assert [prompt.tokens[mark:] for mark in prompt.checkpoints] == [[*b"Why?", END, THINK], [THINK]]
    assert render(TURNS, said("Why?"), checkpoints=True).checkpoints == (6,)


def test_parts_are_joined_for_a_template_that_cannot_read_them():
    messages = said([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}])
    assert render(ECHO, messages).text == "a\nb"
    assert render("{% for part in messages[0].content %}({{ part.text }}){% endfor %}", messages).text == "(a)(b)"


def test_a_lone_surrogate_survives():
    assert render(ECHO, said("\ud800")).tokens == [*"\ufffd".encode()]


def circular():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([], {}, "at least one"),
        (["Hi"], {}, r"messages\[0\] must be an object"),
        (said("Hi", role="end"), {}, "role 'end'"),
        (said(None), {}, "content must be"),
        (said([{"type": "image_url"}]), {}, r"content\[0\] must be a text part"),
        (said(b"Hi"), {}, "type bytes"),
        (said(circular()), {}, "nesting"),
        (said("a" * (1 << 24)), {}, "shorten"),
        ([{"role": "assistant", "tool_calls": "f()"}], {}, "tool_calls"),
        (said("Hi"), {"tools": ["f"]}, "tools must be"),
        (said("Hi"), {"variables": {"bos_token": "x"}}, "bos_token"),
    ],
)
def test_a_bad_request_is_explained(mangler, messages, options, cause):
    with pytest.raises(RequestError, match=cause):
        mangler.prompt(messages, **options)


@pytest.mark.parametrize(
    ("source", "error", "cause"),
    [
        ("{{ raise_exception('No\nway') }}", RequestError, "refuses this conversation: No way"),
        ("{{ messages[5].content }}", RequestError, "fails on this conversation"),
        ("{{ messages.__class__.__mro__ }}", ModelFileError, "may not"),
        ("{% for i in range(99999) %}{{ 'a' * 99999 }}{% endfor %}", ModelFileError, "far more text"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", ModelFileError, "too much memory"),
        pytest.param(
            "{{ (messages[0].content * 2**30) | length }}",
            ModelFileError,
            "too much memory",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits memory"),
        ),
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", ModelFileError, "seconds"),
        ("{{ (9 * messages | length) ** 999999999 > 0 }}", ModelFileError, "seconds"),
    ],
)
def test_a_runaway_template_fails_only_its_request(monkeypatch, source, error, cause):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 1.0 if cause == "seconds" else 30.0)
    with closing(ChatTemplate("{% if wild %}" + source + "{% endif %}" + ECHO, TOKENIZER)) as template:
        with pytest.raises(error, match=cause):
            template.prompt(said("Hi"), variables={"wild": True})
        assert template.prompt(said("Hi")).text == "Hi"


def test_a_syntax_error_names_its_line():
    with pytest.raises(ModelFileError, match="line 2"):
        render("\n{% if %}", said("Hi"))


def test_threads_share_one_process_that_is_replaced_when_killed():
    before = set(psutil.Process().children())
    template = ChatTemplate(ECHO, TOKENIZER)
    [child] = set(psutil.Process().children()) - before
    child.kill()
    child.wait()
    texts = list(map(str, range(100)))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: template.prompt(said(text)).text, texts)) == texts
    [child] = set(psutil.Process().children()) - before
    if sys.platform == "linux":
        assert not any("numpy" in region.path for region in child.memory_maps())
    template.close()
    assert not child.is_running()


SPINS = "{% if wild %}{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}{% endif %}" + ECHO


def spin(template):
    return template.prompt(said("Hi"), variables={"wild": True})


@pytest.mark.parametrize("harm", ["kill", "terminate", "suspend"])
def test_a_worker_that_is_ended_from_outside_is_not_the_models_fault(monkeypatch, harm):
    before = set(psutil.Process().children())
    with closing(ChatTemplate(SPINS, TOKENIZER)) as template, ThreadPoolExecutor(1) as pool:
        [child] = set(psutil.Process().children()) - before
        template.prompt(said("Hi"))
        monkeypatch.setattr("puna.workers.PATIENCE", 0.15 if harm == "suspend" else 9.0)
        spent = child.cpu_times().user
        spinning = pool.submit(spin, template)
        eventually(lambda: child.cpu_times().user > spent + 0.02)
        getattr(child, harm)()
        assert isinstance(spinning.exception(), ResourceError)
        monkeypatch.undo()
        assert template.prompt(said("Hi")).text == "Hi"


def test_slow_renderings_hold_up_no_other_and_their_processes_are_bounded(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 600.0)
    monkeypatch.setattr("puna.workers.MAX_WORKERS", 2)
    before = set(psutil.Process().children())

    def workers():
        return set(psutil.Process().children()) - before

    def all_ended():
        for worker in workers():
            with suppress(psutil.NoSuchProcess):
                worker.kill()
        return all(future.done() for future in spinning)

    with closing(ChatTemplate(SPINS, TOKENIZER)) as template, ThreadPoolExecutor(4) as pool:
        spinning = [pool.submit(spin, template) for _ in range(4)]
        try:
            eventually(lambda: len(workers()) >= 3)
            assert template.prompt(said("Hi")).text == "Hi"
            assert not any(future.done() for future in spinning)
            eventually(lambda: len(workers()) <= 3)
        finally:
            eventually(all_ended)


def test_a_preempted_rendering_still_gets_its_answer(monkeypatch):
    monkeypatch.setattr("puna.workers.MAX_WORKERS", 1)
    monkeypatch.setattr("puna.workers.SLOW_SECONDS", 0.0)
    texts = list("abcd")
    with closing(ChatTemplate(ECHO, TOKENIZER)) as template, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: template.prompt(said(text)).text, texts)) == texts


def test_the_process_ends_with_its_parent():
    script = "from puna.chat.sandbox import Sandbox; kept = Sandbox(''); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        [child] = psutil.Process(parent.pid).children()
        parent.kill()
    eventually(lambda: gone(child))
