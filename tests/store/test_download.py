"""Large blobs: several connections, busy servers, Xet, and refusals that come before the download."""

import json
import random
import threading
import time
from email.utils import formatdate

import pytest
from huggingface_hub import constants
from support import faults
from support.hub import digest
from support.stores import put, weights

from puna import store
from puna.errors import ModelNotFoundError, UnsupportedError
from puna.store import download

HEAD = 10_000
PIECE = 50_000
DATA = weights(1)[:-400_000] + random.Random(0).randbytes(400_000)
DIGEST = digest(DATA)


@pytest.fixture(autouse=True)
def small_pieces(registry, monkeypatch):
    monkeypatch.setattr(download, "HEAD_BYTES", HEAD)
    monkeypatch.setattr(download, "SHORTEST_PIECE", PIECE)
    monkeypatch.setattr(download, "_SECONDS_BEFORE_RECONNECTING", 0.02)
    registry.add("library/tiny:latest", model=DATA)


def offsets(server, name=DIGEST):
    return sorted(start for file, start in server.downloads if file == name)


def test_pieces_come_over_several_connections_at_once(registry, blobs):
    together = threading.Barrier(download.CONNECTIONS, timeout=60)
    send_file = registry.send_file

    def meet(request, name, data):
        if not request.headers.get("Range", "bytes=0-").startswith("bytes=0-"):
            together.wait()
        send_file(request, name, data)

    registry.send_file = meet
    events = []
    assert store.pull("tiny", progress=events.append).path.read_bytes() == DATA
    assert len(offsets(registry)) == 1 + download.CONNECTIONS and len(blobs()) == 2
    counts = [event.completed for event in events if event.digest == DIGEST]
    assert counts == sorted(counts) and (counts[0], counts[-1]) == (0, len(DATA))


def test_a_server_without_ranges_is_not_asked_for_each_piece(registry):
    registry.ranges = False
    assert store.pull("tiny").path.read_bytes() == DATA and offsets(registry) == [0, 0]


@pytest.mark.parametrize("seed", range(3))
def test_connections_that_break_anywhere_lose_nothing(registry, seed):
    """Only what was on its way when a pull failed is sent twice."""
    chance = random.Random(seed)
    sent = []

    def breaking(request, name, data):
        first, _, last = request.headers["Range"][6:].partition("-")
        wanted = data[int(first) : int(last or len(data)) + 1]
        sent.append(wanted[: chance.choice([0, 3000, 20_000, len(wanted)])])
        request.answer(206, sent[-1], {"Content-Length": len(wanted)})

    send_file = registry.send_file
    registry.send_file = lambda request, name, data: (breaking if data == DATA else send_file)(request, name, data)
    for _ in range(100):
        try:
            model = store.pull("tiny")
            break
        except ModelNotFoundError as error:
            assert "try again" in str(error)
    assert model.path.read_bytes() == DATA and sum(map(len, sent)) < 1.5 * len(DATA)


def test_only_the_holes_are_fetched_after_a_failure(registry):
    send_file = registry.send_file
    hole = f"bytes={HEAD + len(DATA) // 8}-"

    def failing(request, name, data):
        if request.headers.get("Range", "").startswith(hole):
            while len(offsets(registry)) < download.CONNECTIONS:
                time.sleep(0.01)
            return request.answer(500, b"")
        return send_file(request, name, data)

    registry.send_file = failing
    with pytest.raises(ModelNotFoundError, match="500"):
        store.pull("tiny")
    registry.send_file = send_file
    registry.downloads.clear()
    assert store.pull("tiny").path.read_bytes() == DATA
    assert offsets(registry)[0] == HEAD + len(DATA) // 8


def test_a_pull_killed_at_any_point_is_resumed(registry):
    for point in range(0, 200, 5):
        status = faults.forked(faults.killed_at(point), lambda: store.pull("tiny"))
        assert store.pull("tiny").path.read_bytes() == DATA, point
        store.delete("tiny")
        if status == faults.DONE:
            break
    assert status == faults.DONE and point > 10


@pytest.mark.parametrize(("record", "start"), [(None, 200_000), (b"{", 0), (b'{"missing": [[5, 999999]]}', 0)])
def test_an_earlier_versions_partial_file_is_resumed_and_a_bad_record_is_not(registry, home, record, start):
    partial = put(home / "models/v1/blobs" / f"{DIGEST.replace(':', '-')}-partial", DATA[:200_000])
    if record:
        put(partial.with_suffix(".json"), record)
    assert store.pull("tiny").path.read_bytes() == DATA and offsets(registry)[0] == start


@pytest.mark.parametrize(
    "answer", [(429, {"Retry-After": "0"}), (503, {"Retry-After": formatdate(0, usegmt=True)})], ids=["429", "503"]
)
def test_every_request_to_a_busy_server_is_made_again(registry, hub, answer):
    seen = set()
    hub.repositories["owner/gguf"] = {"m.gguf": weights(2)}
    registry.token = "secret"
    registry.busy = hub.busy = lambda path: None if path in seen else seen.add(path) or answer
    assert store.pull("tiny").path.read_bytes() == DATA
    assert store.pull("owner/gguf").path.read_bytes() == weights(2)
    seen.clear()
    store.copy("tiny", "ada/mine")
    del registry.blobs[DIGEST]
    store.push("ada/mine")
    assert registry.blobs[DIGEST] == DATA


def test_retry_after_is_obeyed_within_reason(registry):
    times = []
    registry.busy = lambda path: times.append(time.monotonic()) or (len(times) == 1 and (429, {"Retry-After": "1"}))
    store.pull("tiny")
    assert times[1] - times[0] >= 1

    for seconds, requests in {"0": 7, "3600": 1}.items():
        registry.requests.clear()
        registry.busy = lambda path, seconds=seconds: (429, {"Retry-After": seconds})
        with pytest.raises(ModelNotFoundError, match=r"429.*try again"):
            store.pull("tiny")
        assert len(registry.requests) == requests


@pytest.mark.parametrize("where", ["manifests", DIGEST])
def test_a_wait_can_be_cancelled(registry, where):
    cancel = threading.Event()
    registry.busy = lambda path: where in path and (cancel.set() or (429, {"Retry-After": "299"}))
    with pytest.raises(store.CancelledError):
        store.pull("tiny", cancel=cancel)


def test_an_unknown_architecture_is_refused_before_its_download(registry, hub, blobs):
    novel = weights(1, "novel")
    registry.add("library/stated:latest", {"model_family": "novel"}, model=novel)
    registry.add("library/unstated:latest", {"model_format": "gguf"}, license=b"MIT", model=novel)
    hub.repositories["owner/novel"] = {"m.gguf": novel, "mmproj.gguf": weights(2, "clip")}
    for name in ("stated", "unstated", "owner/novel"):
        with pytest.raises(UnsupportedError, match="unknown architecture 'novel'") as refusal:
            store.pull(name)
        assert len(str(refusal.value)) < 120
    assert offsets(registry, digest(novel)) == [0] and hub.downloads == [("m.gguf", 0)] and not blobs()
    assert {headers["Range"] for *_, headers in hub.requests + registry.requests} == {None, f"bytes=0-{HEAD - 1}"}


def test_ollamas_own_architectures_and_unknown_drafts_are_pulled(registry):
    registry.add("library/oss:latest", {"model_family": "gptoss"}, model=weights(1, "olmo3"), draft=weights(2, "novel"))
    assert store.pull("oss").draft.read_bytes() == weights(2, "novel")


def test_of_a_manifest_list_only_the_gguf_variant_is_pulled(registry):
    registry.add("library/listed:mlx", tensor=b"for Apple's processors")
    registry.add("library/listed:ggml", model=weights(2))
    variants = {"mlx": "library/listed:mlx", "ggml": "library/listed:ggml", "llamacpp": "library/tiny:latest"}
    registry.add_list("library/listed:latest", **variants)
    model = store.pull("listed")
    assert model.path.read_bytes() == DATA and model.digest == digest(registry.manifests["library/tiny:latest"])[7:]
    assert json.loads(registry.manifests["library/listed:latest"])["mediaType"] in registry.requests[0][2]["Accept"]
    assert not offsets(registry, digest(weights(2)))

    registry.add_list("library/listed:latest", mlx="library/listed:mlx")
    with pytest.raises(UnsupportedError, match="no GGUF"):
        store.pull("listed")


@pytest.fixture
def xet(hub, tmp_path, monkeypatch):
    """The real client of Xet, with a folder for its storage."""
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    hf_xet = pytest.importorskip("hf_xet")
    hub.xet_url = f"local://{tmp_path / 'storage'}"
    session = hf_xet.XetSession(config=hf_xet.XetConfig().with_config("telemetry.enabled", False))
    with session.new_upload_commit(endpoint=hub.xet_url) as commit:
        upload = commit.start_upload_bytes(DATA)
    hub.xet["m.gguf"] = upload.result().xet_info.hash
    hub.repositories["owner/gguf"] = {"m.gguf": DATA}


def test_a_file_comes_from_xet_from_where_it_stopped(hub, xet, home, tmp_path, monkeypatch):
    hub.tokens["owner/gguf"] = "secret"
    monkeypatch.setenv("HF_TOKEN", "secret")
    put(home / "models/v1/blobs" / f"{DIGEST.replace(':', '-')}-partial", DATA[:200_000])
    events = []
    assert store.pull("owner/gguf", progress=events.append).path.read_bytes() == DATA and not hub.downloads
    assert next(event.completed for event in events if event.total) == 200_000
    asked = [headers["Authorization"] for _, path, headers in hub.requests if "xet-read-token" in path]
    assert set(asked) == {"Bearer secret"}
    assert [path for path in home.rglob("*") if path.is_file() and path.stat().st_size > 100_000] == [
        store.find("owner/gguf").path
    ]
    assert not (tmp_path / "hf").exists()


@pytest.mark.parametrize("hash", ["0" * 64, "1" * 64], ids=["empty", "absent"])
def test_plain_http_stands_in_for_xet(hub, xet, caplog, hash):
    hub.xet["m.gguf"] = hash
    assert store.pull("owner/gguf").path.read_bytes() == DATA
    assert "Xet failed" in caplog.text and len(offsets(hub, "m.gguf")) == 1 + download.CONNECTIONS
