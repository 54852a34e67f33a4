"""Images and text files, with a model that sees and one that does not."""

import base64
import io

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from support.chat_page import (
    HELLO,
    ask,
    attach,
    choose_model,
    configure,
    expect_messages,
    finished,
    open_conversation,
    page_server,
    png,
    say,
)
from support.vision_models import saved, vision_model

pytestmark = pytest.mark.slow

SMALL = png()
# Gives the page a file as a paste or a drop does.
BRING = """([kind, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], "brought.png", { type: "image/png" }));
  const event = kind === "paste" ? new ClipboardEvent(kind, { clipboardData: data, bubbles: true })
                                 : new DragEvent(kind, { dataTransfer: data, bubbles: true });
  document.getElementById("prompt").dispatchEvent(event);
}"""
# Photos are then decoded only once the test calls decode().
SLOW_DECODING = """() => {
  const create = createImageBitmap;
  const allowed = new Promise((resolve) => (window.decode = resolve));
  window.createImageBitmap = (file) => allowed.then(() => create(file));
}"""


@pytest.fixture(scope="module")
def running(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    (folder / "multimodal").symlink_to(vision_model("smolvlm").folder)
    with page_server(folder, models["usual"], folder / "multimodal") as running:
        yield running


def images_of(message):
    return [base64.b64decode(url.partition(",")[2]) for url in message.get("images", [])]


def test_images_are_chosen_pasted_dropped_and_kept(page, gate):
    configure(page, max_tokens="2")
    page.click("#model")
    expect(page.locator("#choices button:has(.badge) .name")).to_have_text(["multimodal"])
    page.keyboard.press("Escape")
    choose_model(page, "multimodal")
    noise = np.random.default_rng(0).integers(0, 256, (300, 3000, 3), np.uint8)
    attach(page, {"large.png": saved(Image.fromarray(noise))})
    for kind in ("paste", "drop", "drop"):
        page.evaluate(BRING, [kind, list(SMALL)])
    expect(page.locator("#attached img")).to_have_count(4)
    page.get_by_label("Remove").last.click()
    expect(page.locator("#attached img")).to_have_count(3)
    page.reload()
    expect(page.locator("#attached img")).to_have_count(3)
    page.click("#send")
    expect(finished(page).locator("small")).to_contain_text("token")
    large, *small = images_of(gate.chats[0]["messages"][0])
    assert Image.open(io.BytesIO(large)).size == (2048, 205)
    assert small == [SMALL, SMALL]

    page.reload()
    expect(page.locator(".user img[src^='data:']")).to_have_count(3)
    ask(page, "And now?", 2)
    assert images_of(gate.chats[1]["messages"][0]) == [large, *small]


def test_a_message_whose_photos_are_slow_stays_where_it_was_written(page, gate):
    ask(page, "Elsewhere")
    page.click("#new")
    page.evaluate(SLOW_DECODING)
    attach(page, {"one.png": SMALL, "two.png": SMALL})
    say(page, "With photos")
    open_conversation(page, "Elsewhere")
    page.fill("#prompt", "A draft")
    page.evaluate("decode()")
    expect(page.locator("#saved a")).to_have_text(["With photos", "Elsewhere"])
    expect_messages(page, "Elsewhere", HELLO)
    expect(page.locator("#prompt")).to_have_value("A draft")
    expect(page.locator("#attached li")).to_have_count(0)
    open_conversation(page, "With photos")
    expect_messages(page, "With photos", HELLO)
    expect(page.locator(".user img")).to_have_count(2)


def test_a_message_whose_photo_is_unfit_returns_to_the_box(page, gate):
    page.evaluate(SLOW_DECODING)
    attach(page, {"notes.png": b"words"})
    say(page, "Look")
    page.evaluate("decode()")
    expect(page.locator("#notice")).to_contain_text("notes.png is not an image")
    expect(page.locator("#prompt")).to_have_value("Look")
    assert gate.chats == []


def test_a_model_without_vision_answers_the_text_and_the_photo_can_be_removed(page, gate):
    attach(page, {"cat.png": SMALL})
    expect(page.locator("#attached img")).to_have_count(1)
    expect(ask(page, "").locator(".note")).to_contain_text("1 image, since this model cannot see")
    expect(ask(page, "And this text?", 2)).to_contain_text(HELLO)
    assert not any(map(images_of, gate.chats[-1]["messages"]))

    page.get_by_label("Edit", exact=True).first.click()
    page.get_by_label("Remove cat.png").click()
    page.get_by_label("Edited message").fill("No photo")
    page.get_by_text("Send again").click()
    expect_messages(page, "No photo", HELLO)
    assert gate.contents() == ["No photo"]
    page.locator(".user").get_by_label("Previous version").click()
    expect(page.locator(".user img")).to_have_count(1)


def test_a_file_that_is_dropped_while_the_page_starts_is_kept(page):
    page.add_init_script("""addEventListener("DOMContentLoaded", () => {
      const dataTransfer = new DataTransfer();
      dataTransfer.items.add(new File(["Hi"], "early.txt"));
      dispatchEvent(new DragEvent("drop", { dataTransfer }));
    })""")
    page.reload()
    expect(page.locator("#attached")).to_have_text("early.txt")


def test_stop_does_not_wait_for_the_model_that_a_photo_loads(page, gate):
    page.route("**/props?*", lambda route: None)
    attach(page, {"cat.png": SMALL})
    with page.expect_request("**/props?*"):
        say(page, "Look")
    page.click("#stop")
    expect(finished(page)).to_contain_text("stopped")
    assert gate.chats == []


def test_text_files_as_people_save_them(page, gate):
    text = "Grüße \ufffd\n```\ncode\n```\n"
    files = {
        "plain.md": text.encode(),
        "windows.md": text.replace("\n", "\r\n").encode("utf-8-sig"),
        "wide.md": text.encode("utf-16"),
        "big-endian.md": f"\ufeff{text}".encode("utf-16-be"),
    }
    for name, data, cause in [
        ("paper.pdf", b"%PDF\0\xff", "paper.pdf is neither an image nor UTF-8 text"),
        ("old.txt", "Grüße".encode("latin-1"), "old.txt is neither an image nor UTF-8 text"),
        ("huge.log", b"a" * (5 << 20), "huge.log is larger than 4 MiB"),
    ]:
        attach(page, {name: data})
        expect(page.locator("#notice")).to_contain_text(cause)
    attach(page, files)
    ask(page, "Compare")
    assert gate.contents() == ["".join(f"File: {name}\n````\n{text}````\n\n" for name in files) + "Compare"]
    page.get_by_role("button", name="wide.md").click()
    expect(page.locator("#preview pre")).to_have_text(text)
