"""Drives Firefox over WebDriver BiDi. Playwright cannot, since it sends commands that Debian's release lacks."""

import json
import subprocess
from contextlib import contextmanager, suppress
from itertools import count

from websockets.sync.client import connect

from support.clients import TIMEOUT
from support.serving import eventually

ENTER = "\ue007"


class Firefox:
    def __init__(self, socket):
        self._socket = socket
        self._numbers = count()
        self.errors = []  # what its pages have logged
        self.send("session.new", capabilities={})
        self.send("session.subscribe", events=["log.entryAdded"])

    def send(self, method, **params):
        number = next(self._numbers)
        self._socket.send(json.dumps({"id": number, "method": method, "params": params}))
        while (message := json.loads(self._socket.recv(TIMEOUT))).get("id") != number:
            if message["params"]["level"] == "error":
                self.errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

    def open(self, url):
        tab = Tab(self, self.send("browsingContext.create", type="tab")["context"])
        tab.send("browsingContext.navigate", url=url, wait="complete")
        return tab


class Tab:
    def __init__(self, browser, context):
        self._browser = browser
        self._context = context

    def send(self, method, **params):
        return self._browser.send(method, context=self._context, **params)

    def _run(self, expression):
        target = {"context": self._context}
        answer = self._browser.send("script.evaluate", expression=expression, target=target, awaitPromise=True)
        assert answer["type"] == "success", answer
        return answer["result"]

    def evaluate(self, expression):
        return json.loads(self._run(f"(async () => JSON.stringify((await ({expression})) ?? null))()")["value"])

    def texts(self, selector):
        return self.evaluate(f"[...document.querySelectorAll({selector!r})].map((node) => node.textContent)")

    def expect(self, selector, texts):
        with suppress(AssertionError):
            eventually(lambda: self.texts(selector) == texts)
        assert self.texts(selector) == texts

    def _find(self, selector):
        """Waits for it, and scrolls to it."""
        self.send("browsingContext.activate")
        node = f"document.querySelector({selector!r})"
        eventually(lambda: self.evaluate(f"{node}?.checkVisibility({{ visibilityProperty: true }})"))
        self.evaluate(f"{node}.scrollIntoView({{ block: 'nearest' }})")
        return {"sharedId": self._run(node)["sharedId"]}

    def click(self, selector):
        move = {"type": "pointerMove", "x": 0, "y": 0, "origin": {"type": "element", "element": self._find(selector)}}
        actions = [move, {"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0}]
        self.send("input.performActions", actions=[{"type": "pointer", "id": "mouse", "actions": actions}])

    def type(self, selector, text):
        self.click(selector)
        actions = [{"type": kind, "value": key} for key in text for kind in ("keyDown", "keyUp")]
        self.send("input.performActions", actions=[{"type": "key", "id": "keyboard", "actions": actions}])

    def choose_files(self, selector, paths):
        element = {"sharedId": self._run(f"document.querySelector({selector!r})")["sharedId"]}
        self.send("input.setFiles", element=element, files=list(map(str, paths)))

    def reload(self):
        self.send("browsingContext.reload", wait="complete")


@contextmanager
def firefox(program, profile):
    """Firefox calls its makers' services, so start it only on a network with nothing but loopback."""
    command = [program, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port", "0"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            stated = profile / "WebDriverBiDiServer.json"
            address = json.loads(eventually(lambda: stated.exists() and stated.read_text()))
            with connect(f"ws://127.0.0.1:{address['ws_port']}/session", proxy=None, max_size=None) as socket:
                yield Firefox(socket)
        finally:
            process.kill()
