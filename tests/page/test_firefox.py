"""The page's main paths in Firefox, which runs only under benchmarks/isolation.py."""

import json
import shutil

import isolation
import pytest
from support.chat_page import HELLO, STORE_VERSION_1, STORY, VERSION_1, png
from support.firefox import ENTER, firefox
from support.serving import eventually

PROGRAM = shutil.which("firefox-esr")
MESSAGES = ".bubble, .assistant:not(.writing) > .markdown"

pytestmark = [
    pytest.mark.skipif(not PROGRAM, reason="firefox-esr is not installed"),
    pytest.mark.skipif(not isolation.isolated(), reason="run it with benchmarks/isolation.py"),
]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with firefox(PROGRAM, tmp_path_factory.mktemp("profile")) as browser:
        yield browser
    assert browser.errors == []


def start(browser, url):
    tab = browser.open(url)
    eventually(lambda: tab.texts("#choices button"))
    return tab


def test_tabs_branches_drafts_and_a_reload_during_a_reply(browser, gate):
    first = start(browser, gate.url)
    first.type("#prompt", "One" + ENTER)
    first.expect(MESSAGES, ["One", HELLO])
    second = start(browser, first.evaluate("location.href"))
    gate.hold_after("Once upon")
    second.type("#prompt", "A story" + ENTER)
    first.expect(".writing > .markdown", ["Once upon"])
    second.reload()
    second.expect(MESSAGES, ["One", HELLO, "A story", "Once upon"])
    gate.release()

    first.click(".assistant:last-child [aria-label=Regenerate]")
    second.expect(MESSAGES, ["One", HELLO, "A story", STORY])
    first.click(".assistant:last-child [aria-label='Previous version']")
    first.expect(MESSAGES, ["One", HELLO, "A story", "Once upon"])
    first.type("#prompt", "A draft")
    first.reload()
    eventually(lambda: first.evaluate("document.getElementById('prompt').value") == "A draft")


def test_attachments_and_rich_text(browser, gate, tmp_path):
    tab = start(browser, gate.url)
    (tmp_path / "photo.png").write_bytes(png())
    (tmp_path / "notes.txt").write_text("Grüße", encoding="utf-16")
    tab.choose_files("#files", sorted(tmp_path.iterdir()))
    gate.piece_length = 20
    tab.type("#prompt", "A quadratic" + ENTER)
    tab.expect(".assistant:not(.writing) td", ["Norm", "‖v‖=∑ivi2", "5.0", "Volume", "2*3*4", "24"])
    assert "Grüße" in gate.contents()[0]
    assert tab.evaluate("document.querySelector('.user img').naturalWidth") == 60
    above, below = tab.evaluate("[...document.querySelector('mfrac').children].map((n) => n.getBoundingClientRect())")
    assert above["bottom"] <= below["top"]
    selected = tab.evaluate("(getSelection().selectAllChildren(document.querySelector('pre')), `${getSelection()}`)")
    assert selected.rstrip() == tab.texts("pre")[0].rstrip()
    tab.click(".copy-code")
    tab.expect(".copy-code.copied", [""])


def test_what_version_1_stored_opens(browser, gate):
    browser.open(f"{gate.url}/page/icon.svg").evaluate(f"({STORE_VERSION_1})({json.dumps(VERSION_1)})")
    tab = start(browser, f"{gate.url}/#5283219291823938523")
    tab.expect("#saved a", ["An image", "What are these? 🦙"])
    tab.expect(MESSAGES, ["", "Once upon"])
    assert (
        eventually(lambda: tab.evaluate("document.querySelector('.user img')?.src")) == VERSION_1["images"][2]["value"]
    )
