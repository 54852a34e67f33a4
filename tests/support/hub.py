"""Stand-ins for the Hugging Face hub and an Ollama registry on loopback, for the real clients to talk to."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c" * 40


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


class Server(ThreadingHTTPServer):
    """A subclass answers with `respond(request, path)`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        self.requests = []  # Each is a method, a path and the headers.
        self.downloads = []  # Each is a name and the offset that was asked for.
        self.cut_at = None  # Files break off at this offset.
        self.ranges = True
        self.spoil = False
        self.busy = lambda path: None  # It may give a status and headers to answer with instead.

    def send_file(self, request, name, data):
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", "")) if self.ranges else None
        start = int(asked[1]) if asked else 0
        end = int(asked[2]) + 1 if asked and asked[2] else len(data)
        self.downloads.append((name, start))
        data = data[:-1] + bytes([data[-1] ^ 1]) if self.spoil else data
        request.answer(206 if asked else 200, data[: self.cut_at][start:end], {"Content-Length": end - start})

    def handle_error(self, request, address):
        """Clients leave early on purpose."""


@contextmanager
def running(server):
    with server:
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        try:
            yield server
        finally:
            server.shutdown()


class Hub(Server):
    def __init__(self):
        super().__init__()
        self.repositories = {}  # From owner/repo to {file name: bytes}.
        self.tokens = {}  # From a gated repository to the token that opens it.
        self.xet = {}  # From a file's name to its hash in Xet.
        self.xet_url = ""

    def respond(self, request, path):
        name, action, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)?/?([^/]*)/?[^/]*/?(.*)", path).groups()
        files = self.repositories.get(name)
        token = self.tokens.get(name)
        if files is None:
            request.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif action == "tree":
            request.answer(200, [self._listed(file, data, hidden=bool(token)) for file, data in files.items()])
        elif action == "xet-read-token":
            access = {"casUrl": self.xet_url, "accessToken": "for Xet", "exp": 2**32}
            headers = dict(zip(["X-Xet-Cas-Url", "X-Xet-Access-Token", "X-Xet-Token-Expiration"], access.values()))
            request.answer(200, access, headers)
        elif action != "resolve":
            request.answer(200, {"id": name, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]})
        elif token and request.headers["Authorization"] != f"Bearer {token}":
            request.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        elif request.command == "HEAD":
            listed = self._listed(rest, files[rest])
            headers = {"ETag": listed.get("lfs", listed)["oid"], "X-Repo-Commit": COMMIT}
            route = f"{self.url}/api/models/{name}/xet-read-token/{COMMIT}"
            xet = {"X-Xet-Hash": self.xet[rest], "X-Xet-Refresh-Route": route} if rest in self.xet else {}
            request.answer(200, files[rest], headers | xet)
        else:
            self.send_file(request, rest, files[rest])

    def _listed(self, file, data, hidden=False):
        oid = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
        large = {"lfs": {"oid": "*" * 64 if hidden else digest(data)[7:], "size": len(data), "pointerSize": 130}}
        entry = {"type": "file", "path": file, "size": len(data), "oid": oid, "xetHash": self.xet.get(file)}
        return entry | large if file.endswith((".gguf", ".safetensors")) else entry


class Registry(Server):
    def __init__(self):
        super().__init__()
        self.manifests = {}  # From owner/model:tag to bytes.
        self.blobs = {}
        self.uploads = []
        self.token = None  # If set, it is asked for.
        self.realm = f"{self.url}/token"
        self.storage = None  # Another registry, to which downloads of blobs are redirected.

    def add(self, name, config=None, **layers):
        """Each keyword is a kind of layer, such as model or params."""

        def layer(media_type, content):
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            self.blobs[digest(data)] = data
            return {"mediaType": f"application/vnd.{media_type}", "digest": digest(data), "size": len(data)}

        manifest = {
            "schemaVersion": 2,
            "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
            "config": layer("docker.container.image.v1+json", config or {"model_family": "llama"}),
            "layers": [layer(f"ollama.image.{kind}", content) for kind, content in layers.items()],
        }
        self.manifests[name] = json.dumps(manifest).encode()

    def add_list(self, name, **variants):
        """Each keyword is one of Ollama's runners, with the name of the manifest that is for it."""
        entries = []
        for runner, variant in variants.items():
            text = self.manifests[variant]
            self.blobs[digest(text)] = text
            entry = {"mediaType": json.loads(text)["mediaType"], "digest": digest(text), "runner": runner}
            entries.append(entry | {"format": "safetensors" if runner == "mlx" else "gguf"})
        listed = {"schemaVersion": 2, "mediaType": "application/vnd.ollama.manifest.list.v2+json", "manifests": entries}
        self.manifests[name] = json.dumps(listed).encode()

    def respond(self, request, path):
        if path == "/token":
            return request.answer(200, {"token": self.token})
        if self.token and request.headers["Authorization"] != f"Bearer {self.token}":
            return request.answer(
                401, b"", {"WWW-Authenticate": f'Bearer realm="{self.realm}",service="s",scope="a b"'}
            )
        repository, kind, last = re.fullmatch(r"/v2/(.+?)/(manifests|blobs/uploads|blobs)/(.*)", path).groups()
        if kind == "blobs/uploads":
            return self._upload(request, path, last)
        shelf, key = (self.manifests, f"{repository}:{last}") if kind == "manifests" else (self.blobs, last)
        if request.command == "PUT":
            shelf[key] = request.body
            return request.answer(201, b"")
        if key not in shelf:
            return request.answer(404, b"")
        if kind == "manifests" or request.command == "HEAD":
            return request.answer(200, shelf[key])
        if self.storage:
            return request.answer(307, b"", {"Location": self.storage.url + path})
        return self.send_file(request, key, shelf[key])

    def _upload(self, request, path, number):
        if request.command == "POST":
            self.uploads.append(b"")
            return request.answer(202, b"", {"Location": f"{self.url}{path}{len(self.uploads) - 1}"})
        self.uploads[int(number)] += request.body
        if request.command == "PATCH":
            return request.answer(202, b"", {"Location": self.url + path})
        data = self.uploads[int(number)]
        self.blobs[digest(data)] = data
        return request.answer(201 if parse_qs(urlsplit(request.path).query)["digest"] == [digest(data)] else 400, b"")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path, self.headers))
        path = unquote(urlsplit(self.path).path)
        if busy := self.server.busy(path):
            self.answer(busy[0], b"", busy[1])
        else:
            self.server.respond(self, path)

    do_HEAD = do_POST = do_PUT = do_PATCH = do_GET

    def answer(self, status, body, headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
