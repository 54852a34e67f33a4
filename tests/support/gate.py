"""Stands between a browser and the real server, to record requests, slow or hold a reply, or play dead."""

import json
import threading
import time
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from support.clients import TIMEOUT


class Gate(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, server_url):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target = urlsplit(server_url).netloc
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.chats = []  # the bodies of the requests for replies
        self.rendered = []  # the texts that were sent to be rendered
        self.down = False
        self.piece_length = None  # a reply is passed on in pieces of this many characters
        self._hold_after = None
        self._released = threading.Event()

    def hold_after(self, text):
        """Streams stop after this text of a reply, or this status of a pull, until `release`."""
        self._hold_after = text
        self._released = threading.Event()

    def release(self):
        self._hold_after = None
        self._released.set()

    def contents(self):
        """Of the messages in the last request for a reply."""
        return [message["content"] for message in self.chats[-1]["messages"]]

    def paced(self, line):
        """The lines to pass on for one line of a stream."""
        item = json.loads(line)
        hold = self._hold_after
        released = self._released
        if "message" not in item or not item["message"]["content"]:
            yield line
            if hold and item.get("total") and hold in item["status"]:
                released.wait(TIMEOUT)
            return
        content = item["message"]["content"]
        before, held, after = content.partition(hold) if hold else (content, "", "")
        yield from self._pieces(item, before + held)
        if held:
            released.wait(TIMEOUT)
        yield from self._pieces(item, after)

    def _pieces(self, item, content):
        length = self.piece_length or len(content) + 1
        for start in range(0, len(content), length):
            item["message"]["content"] = content[start : start + length]
            yield json.dumps(item).encode() + b"\n"
            item["message"].pop("thinking", None)
            time.sleep(0.01)

    def handle_error(self, request, address):
        """A browser leaves early when it stops a reply."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        gate = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if gate.down:
            return
        if self.path == "/api/chat":
            gate.chats.append(json.loads(body))
        elif self.path == "/page/render":
            gate.rendered.append(json.loads(body)["tail"]["text"])
        connection = HTTPConnection(gate.target, timeout=TIMEOUT)
        try:
            connection.request(self.command, self.path, body, dict(self.headers))
            self._pass_on(connection.getresponse())
        finally:
            connection.close()

    do_POST = do_GET

    def _pass_on(self, response):
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            if name.lower() not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        self.end_headers()
        if "ndjson" not in response.getheader("content-type", ""):
            self.wfile.write(response.read())
            return
        for line in response:
            for piece in self.server.paced(line):
                if self.server.down:
                    return
                self.wfile.write(piece)

    def log_message(self, *_):
        pass
