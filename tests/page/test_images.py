import base64
import io

from PIL import Image
from playwright.sync_api import expect
from support.sighted import picture, saved

SMALL = saved(picture(60, 40))
# Gives the page a file as a paste or a drop does.
BRING = """([kind, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], "brought.png", { type: "image/png" }));
  const event = kind === "paste" ? new ClipboardEvent(kind, { clipboardData: data, bubbles: true })
                                 : new DragEvent(kind, { dataTransfer: data, bubbles: true });
  document.getElementById("prompt").dispatchEvent(event);
}"""


def choose(page, name, data):
    with page.expect_file_chooser() as chooser:
        page.click("#attach")
    chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": data})


def images_of(message):
    return [base64.b64decode(part["image_url"]["url"].partition(",")[2]) for part in message["content"][:-1]]


def test_images_are_attached_pasted_dropped_and_kept(page, server):
    choose(page, "large.png", saved(picture(3000, 600)))
    for kind in ("paste", "drop", "drop"):
        page.evaluate(BRING, [kind, list(SMALL)])
    expect(page.locator("#attached img")).to_have_count(4)
    page.get_by_role("button", name="Remove").last.click()
    page.click("#send")
    expect(page.locator(".assistant:not(.writing)")).to_have_count(1)
    large, *small = images_of(server.requests[0]["messages"][0])
    assert Image.open(io.BytesIO(large)).size == (2048, 410) and small == [SMALL, SMALL]

    page.reload()
    expect(page.locator(".user img[src^='data:']")).to_have_count(3)
    page.fill("#prompt", "And now?")
    page.click("#send")
    expect(page.locator(".assistant:not(.writing)")).to_have_count(2)
    assert server.requests[1]["messages"][::2] == [
        *server.requests[0]["messages"],
        {"role": "user", "content": "And now?"},
    ]


def test_a_file_that_is_no_image_is_named(page):
    choose(page, "notes.png", b"words")
    expect(page.locator("#notice")).to_contain_text("notes.png is not an image")
