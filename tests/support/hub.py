"""A stand-in for the Hugging Face hub on loopback, for the real client to talk to."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # From owner/repo to {file name: bytes}.
        self.tokens = {}  # From a gated repository to the token that opens it.
        self.requests = []
        self.downloads = []


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        name, action, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)?/?([^/]*)/?[^/]*/?(.*)", path).groups()
        files = self.server.repositories.get(name)
        token = self.server.tokens.get(name)
        if files is None:
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif action == "tree":
            tree = [
                {"type": "file", "path": file, "size": len(data), "oid": _hash(data)} for file, data in files.items()
            ]
            self.answer(200, json.dumps(tree).encode())
        elif action != "resolve":
            siblings = [{"rfilename": file} for file in files]
            self.answer(200, json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}).encode())
        elif token and self.headers["Authorization"] != f"Bearer {token}":
            self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        else:
            if self.command == "GET":
                self.server.downloads.append(rest)
            self.answer(200, files[rest], {"ETag": f'"{_hash(files[rest])}"', "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for header in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _hash(data):
    return hashlib.sha1(data).hexdigest()
