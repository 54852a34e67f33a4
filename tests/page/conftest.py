import shutil

import pytest
from playwright.sync_api import sync_playwright
from support.chat_server import chat_server


# These last only for a module, since playwright holds this thread's event loop while it is open.
@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        # No name resolves, so not even the browser's own services can leave loopback.
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=path, args=[only_loopback, "--disable-gpu"])


@pytest.fixture(scope="module")
def running():
    with chat_server() as mock:
        yield mock


@pytest.fixture
def server(running):
    running.reset()
    return running


@pytest.fixture(scope="module")
def context(browser):
    return browser.new_context(permissions=["clipboard-read", "clipboard-write"])


@pytest.fixture
def page(context, server):
    """The page with nothing saved. It must make no outside request and break no rule of its policy."""
    page, requests, messages = context.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: messages.append(message.text))
    page.goto(server.url)
    page.wait_for_selector("#model option", state="attached")
    yield page
    page.evaluate("localStorage.clear()")
    page.close()
    assert all(url.startswith((server.url + "/", "data:")) for url in requests)
    assert [message for message in messages if "Failed to load resource" not in message] == []
