"""What the tests of the chat page share: the models' replies, the server, and the steps that a user takes."""

import io
import json
import os
from contextlib import contextmanager
from pathlib import Path

from PIL import Image
from playwright.sync_api import expect

from support import hub
from support.gate import Gate
from support.rich_text import RICH_TEXT
from support.serving import serving

HELLO = "Hello there."
STORY = "Once upon a time, a llama lived on the puna. The end."
MARKUP = '<b>bold</b> <img src="/api/tags"> <script>document.title = 1</script> [a](javascript:void(0))'
LONG_CODE = "".join(f"value_{number} = compute({number})  # step {number}\n" for number in range(300))
LONG_PARAGRAPH = " ".join(f"word{number}" for number in range(2000))
# Each is the reply to a message that has its keyword.
REPLIES = {
    "": HELLO,
    "story": STORY,
    "think": "<think>Let me **see**.</think>Olá 🦙",
    "quadratic": RICH_TEXT,
    "markup": MARKUP + " ![a picture](http://a.test/picture.png)",
    "program": f"1. Run this:\n   ```python\n{''.join('   ' + line for line in LONG_CODE.splitlines(True))}   ```",
    "ramble": LONG_PARAGRAPH,
    "wide": f"{'x' * 300}\n```\n{'y ' * 300}\n```\n{'|wide' * 40}\n{'|-' * 40}\n\n$${'a+' * 90}b$$ and ${'c+' * 90}d$",
    "silence": "",
}
PHONE = {"viewport": {"width": 320, "height": 568}, "is_mobile": True, "has_touch": True}
# All that the page of version 1 stored for two conversations with images.
VERSION_1 = json.loads((Path(__file__).parents[1] / "page/version_1.json").read_text(encoding="utf-8"))
# Stores data as the page of version 1 did, and like that page leaves the database open.
STORE_VERSION_1 = """({ localStorage: entries, images }) => new Promise((resolve) => {
  Object.assign(localStorage, entries);
  const opening = indexedDB.open("puna", 1);
  opening.onupgradeneeded = () => opening.result.createObjectStore("images");
  opening.onsuccess = () => {
    const transaction = opening.result.transaction("images", "readwrite");
    for (const { key, value } of images) transaction.objectStore("images").put(value, key);
    transaction.oncomplete = () => resolve();
  };
})"""


@contextmanager
def page_server(folder, *arguments, **environment):
    """The real server with a store of its own, which shares only the compiled kernels with other tests."""
    kernels = Path(os.environ["PUNA_HOME"], "kernels")
    kernels.mkdir(mode=0o700, exist_ok=True)
    (folder / "kernels").symlink_to(kernels)
    private = dict.fromkeys(["PUNA_HOME", "HOME", "HF_HOME", "HF_HUB_CACHE"], str(folder))
    with serving(*arguments, "--threads", 1, **private, **environment) as running:
        yield running


@contextmanager
def gate_to(running):
    with hub.running(Gate(running.url)) as gate:
        try:
            yield gate
        finally:
            gate.release()


def say(page, text):
    page.fill("#prompt", text)
    page.press("#prompt", "Enter")


def finished(page, replies=1):
    """The last reply, once the branch has this many and none is being written."""
    expect(page.locator(".assistant:not(.writing)")).to_have_count(replies)
    expect(page.locator("#send")).to_be_visible()
    return page.locator(".assistant").last


def ask(page, text, replies=1):
    say(page, text)
    return finished(page, replies)


def expect_messages(page, *texts):
    expect(page.locator(".bubble, .assistant > .markdown")).to_have_text(list(texts))


def open_conversation(page, title):
    page.locator("#saved").get_by_role("link", name=title).click()
    expect(page.locator(".entry.current")).to_contain_text(title)


def use_tool(page, title, tool):
    """Press one of the buttons of a conversation in the sidebar."""
    entry = page.locator(".entry", has_text=title)
    entry.hover()
    entry.get_by_role("button", name=tool).click()


def configure(page, **fields):
    page.click("#open-settings")
    for name, value in fields.items():
        page.fill(f"[name={name}]", value)
    # The dialog's close event comes a moment later and moves the focus, which would take the next keys elsewhere.
    dialog = page.locator("#settings")
    dialog.evaluate("(node) => { node.done = new Promise((resolve) => node.addEventListener('close', resolve)); }")
    page.get_by_role("button", name="Save").click()
    dialog.evaluate("async (node) => { await node.done; }")


def choose_model(page, name):
    page.click("#model")
    page.locator("#choices button", has_text=name).click()
    expect(page.locator("#model-name")).to_contain_text(name)


def png(width=60, height=40, colour="teal"):
    Image.new("RGB", (width, height), colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def attach(page, files):
    """`files` goes from names to bytes."""
    types = {name: "image/png" if name.endswith(".png") else "application/octet-stream" for name in files}
    page.set_input_files("#files", [{"name": name, "mimeType": types[name], "buffer": files[name]} for name in files])
