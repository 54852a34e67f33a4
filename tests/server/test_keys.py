"""Each API key, and each cache_salt, has a cache and slots of its own."""

import pytest
from support.serving import serving

TEXT = "The code of the shed is 7305, and the key is under the third pot. " * 3
CHAT = {"messages": [{"role": "user", "content": TEXT}], "stream": False}
ADMIN = {"x-api-key": "root"}


@pytest.fixture(scope="module")
def post(model):
    with serving(model, "--admin-key", "root", "--threads", 1, PUNA_API_KEY="ann, bob,") as running:

        def send(key, path, body, headers=None):
            headers = {"Authorization": f"Bearer {key}"} | (headers or {})
            return running.http.client.post(path, json={"model": model} | body, headers=headers)

        yield send


def cached(post, key, prompt, **fields):
    return post(key, "/completion", {"prompt": prompt, "n_predict": 1, **fields}).json()["tokens_cached"]


def test_keys_share_no_prefix_whatever_salt_they_choose(post):
    assert [cached(post, key, TEXT) > 0 for key in ("bob", "bob", "ann", "ann")] == [False, True, False, True]
    cached(post, "bob", "Bob's. " + TEXT)
    assert [cached(post, "ann", "Bob's. " + TEXT, cache_salt=salt) for salt in ("1", "1 ", " ")] == [0, 0, 0]
    assert [post(key, "/tokenize", {"content": "a"}).status_code for key in ("ann, bob,", "eve", ",")] == [
        200,
        401,
        401,
    ]


def test_the_flag_can_be_repeated_and_is_never_split(model):
    with serving(model, "--api-key", "a,b", "--api-key", "c d", PUNA_API_KEY="e") as running:
        keys = ["a,b", "c d", "a", "c", "e"]
        statuses = [running.http.client.get("/api/ps", headers={"x-api-key": key}).status_code for key in keys]
    assert statuses == [200, 200, 401, 401, 401]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", CHAT | {"max_tokens": 1}),
        ("/v1/completions", {"prompt": TEXT, "max_tokens": 1}),
        ("/v1/responses", {"input": TEXT, "max_output_tokens": 1}),
        ("/v1/messages", CHAT | {"max_tokens": 1}),
        ("/api/chat", CHAT | {"options": {"num_predict": 1}}),
        ("/api/generate", {"prompt": TEXT, "stream": False, "options": {"num_predict": 1}}),
    ],
)
def test_every_route_honours_the_salt(post, path, body):
    """Ollama reports no cached tokens, so each route fills the cache and another looks into it."""
    response = post("ann", path, body | {"cache_salt": path})
    assert response.status_code == 200 and "cache_salt" not in response.headers.get("Puna-Unused-Fields", "")
    prompt = TEXT if path == "/v1/completions" else post("ann", "/apply-template", CHAT).json()["prompt"]
    assert [cached(post, "ann", prompt, cache_salt=salt) > 0 for salt in (f"not {path}", path)] == [False, True]


def test_slots_belong_to_a_key_and_a_salt(post):
    prompt = "In a slot. " + TEXT
    cached(post, "bob", prompt, id_slot=5, cache_salt="s")
    file = {"filename": "keys.bin"}
    assert post("bob", "/slots/5?action=save", file | {"cache_salt": "s"}).status_code == 403
    assert post("ann", "/slots/5?action=save", file | {"cache_salt": "s"}, ADMIN).status_code == 400
    assert post("bob", "/slots/5?action=save", file, ADMIN).status_code == 400
    assert post("bob", "/slots/5?action=erase", {}, ADMIN).json()["n_erased"] == 0
    saved = post("bob", "/slots/5?action=save", file | {"cache_salt": "s"}, ADMIN).json()["n_saved"]
    post("bob", "/slots/0?action=restore", file | {"cache_salt": "t"}, ADMIN).raise_for_status()
    found = [cached(post, key, prompt, cache_salt="t") for key in ("ann", "bob")]
    assert found == [0, saved - 1]


def test_the_admin_key_alone_saves_the_first_keys_slot_unless_that_is_not_cached(post):
    cached(post, "ann", TEXT, id_slot=6)
    assert post("root", "/slots/6?action=save", {"filename": "keys.bin"}).status_code == 200
    cached(post, "ann", TEXT, id_slot=6, cache=False)
    assert post("root", "/slots/6?action=save", {"filename": "keys.bin"}).status_code == 400
