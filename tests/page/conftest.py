import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright
from support.chat_page import REPLIES, gate_to, page_server
from support.scripted import write_scripted

expect.set_options(timeout=60_000)


# This lasts only for a module, since playwright holds this thread's event loop while it is open.
@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        # No other name resolves, so not even the browser's own services can leave loopback.
        only_loopback = "--host-resolver-rules=MAP phone.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        flags = [only_loopback, "--disable-background-networking", "--no-proxy-server", "--disable-gpu"]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {
        "embedder": write_scripted(folder / "embedder.gguf", REPLIES, embeds=True),
        "usual": write_scripted(folder / "Scripted-Llama-3.1-8B-Instruct-Q8_0.gguf", REPLIES),
        "short": write_scripted(folder / "Scripted-Llama-3.1-8B-Instruct-Q4_K_M.gguf", REPLIES, context=512),
    }


@pytest.fixture(scope="package")
def running(models, tmp_path_factory):
    with page_server(tmp_path_factory.mktemp("store"), *models.values(), "--allow-host", "phone.test") as running:
        yield running


@pytest.fixture
def gate(running):
    with gate_to(running) as gate:
        yield gate


@pytest.fixture
def visit(browser):
    """Opens the page in a browser that has nothing saved. It must reach no other origin, and log no error."""
    contexts = []
    problems = []

    def note_request(request, url):
        if not request.url.startswith((url + "/", "data:", "blob:" + url)):
            problems.append(request.url)

    def visit(url, path="/", **options):
        context = browser.new_context(**options)
        contexts.append(context)
        context.set_default_timeout(60_000)
        if urlsplit(url).hostname == "127.0.0.1":
            context.grant_permissions(["clipboard-read", "clipboard-write"])
        context.on("request", lambda request: note_request(request, url))
        context.on("console", lambda message: problems.append(message.text))
        context.on("weberror", lambda error: problems.append(error.error.stack))
        context.on("dialog", lambda dialog: dialog.accept())
        page = context.new_page()
        page.goto(url + path)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert [problem for problem in problems if "Failed to load resource" not in problem] == []


@pytest.fixture
def page(visit, gate):
    page = visit(gate.url)
    expect(page.locator("#model")).to_be_visible()
    return page
