"""Choosing a model, getting the first one, and keys."""

import re

import pytest
from playwright.sync_api import expect
from support import hub as stand_ins
from support.chat_page import HELLO, PHONE, ask, configure, gate_to, page_server, say

SUGGESTED = "HuggingFaceTB/SmolLM2-360M-Instruct"
IS_WHOLE = "(node) => node.scrollWidth <= node.clientWidth && node.getBoundingClientRect().right <= innerWidth"


def test_the_picker_prefers_a_chat_model_and_shows_whole_names_on_a_phone(visit, gate):
    page = visit(gate.url, **PHONE)
    names = [f"Scripted-Llama-3.1-8B-Instruct-{kind}" for kind in ("Q8_0", "Q4_K_M")]
    expect(page.locator("#model-name")).to_have_text(names[0])
    page.tap("#model")
    expect(page.locator("#choices .name")).to_have_text([*names, "embedder"])
    expect(page.locator("#choices button").last).to_be_disabled()
    assert all(name.evaluate(IS_WHOLE) for name in page.locator("#model-name, #choices .name").all())


def test_models_of_the_same_name_are_told_apart(page):
    names = [
        "hf.co/a/M-GGUF:Q8_0",
        "hf.co/b/M-GGUF:Q8_0",
        "hf.co/b/M-GGUF:Q4_0",
        "C:\\x\\m.gguf",
        "/y/m.gguf",
        "n:latest",
    ]
    label = """async (names) => {
      const { distinctName } = await import("/page/model-names.js");
      return names.map((name) => distinctName(name, names));
    }"""
    expected = ["a/M-GGUF:Q8_0", "b/M-GGUF:Q8_0", "M:Q4_0", "x/m.gguf", "y/m.gguf", "n"]
    assert page.evaluate(label, names) == expected


@pytest.fixture
def empty(models, tmp_path):
    """The gate to a server with keys and no models, whose hub has the first suggestion."""
    with stand_ins.running(stand_ins.Hub()) as hub:
        hub.repositories[SUGGESTED] = {"model-Q8_0.gguf": models["usual"].read_bytes()}
        keys = ["--api-key", "user", "--admin-key", "admin"]
        environment = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
        with page_server(tmp_path, *keys, **environment) as running, gate_to(running) as gate:
            yield gate


def test_first_use_explains_keys_and_pulls_a_model(visit, empty):
    page = visit(empty.url)
    notice = page.locator("#notice")
    expect(notice).to_contain_text("needs an API key")
    configure(page, key="wrong")
    expect(notice).to_contain_text("refused this API key")
    configure(page, key="user")
    expect(page.get_by_text("Get a model to begin")).to_be_visible()
    expect(notice).to_be_hidden()
    say(page, "Hi")
    expect(notice).to_contain_text("no model that can chat")
    expect(page.locator("#prompt")).to_have_value("Hi")

    suggestion = page.locator(f"[title='{SUGGESTED}:q8_0']")
    suggestion.click()
    expect(page.locator("#pull-problem")).to_contain_text("admin key")
    configure(page, key="admin")
    page.fill("#pull-name", "nobody/nothing")
    page.press("#pull-name", "Enter")
    expect(page.locator("#pull-problem")).to_contain_text("nobody/nothing")

    empty.hold_after("pulling")
    suggestion.click()
    expect(page.get_by_role("progressbar")).to_have_attribute("value", re.compile(r"\d"))
    expect(page.locator("#pull-status")).to_have_text(re.compile("^downloading · . MB of 1 MB"))
    empty.release()
    expect(page.locator("#model-name")).to_have_text(re.compile("SmolLM2-360M-Instruct:q8_0", re.I))
    expect(page.locator("#greeting")).to_be_visible()
    expect(ask(page, "Hi")).to_contain_text(HELLO)
