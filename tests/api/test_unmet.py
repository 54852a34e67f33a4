"""What a stored model states and puna cannot meet is left out, and the user is told."""

import pytest
from support.serving import serving
from support.tiny import tiny

import puna
from puna import store
from puna.store import ModelSource

DRAFTS = {
    "unknown architecture": lambda data: data.replace(b"llama", b"novel"),
    "damaged": lambda data: data[:-100],
    "not a GGUF file": lambda data: b"safetensors",
    "another vocabulary": lambda data: data.replace(b"<|im_start|>", b"<|im_other|>"),
    "must both be decoders": lambda data: tiny("bert").gguf.read_bytes(),
}


@pytest.mark.parametrize("cause", DRAFTS)
def test_a_draft_that_cannot_run_is_left_out_unless_it_was_named(tmp_path, caplog, cause):
    path = tiny("llama").gguf
    draft = tmp_path / "draft.gguf"
    draft.write_bytes(DRAFTS[cause](path.read_bytes()))
    assert puna.fit(ModelSource(path=path, draft=draft)).weights == puna.fit(path).weights
    assert "without the draft" in caplog.text and cause in caplog.text
    with pytest.raises(puna.PunaError, match=cause):
        puna.fit(path, draft=draft)


def test_a_draft_that_would_cost_much_of_the_context_is_left_out(caplog):
    path = tiny("llama").gguf
    alone = puna.fit(path)
    memory = int((puna.fit(path, draft=path).fixed + alone.cache) / 0.9)
    plan = puna.fit(ModelSource(path=path, draft=path), memory=memory)
    assert (plan.weights, plan.context, plan.left_out) == (alone.weights, alone.context, ("draft",))
    assert "too little memory" in caplog.text
    assert puna.fit(ModelSource(path=path, draft=path), memory=2 * memory).weights == 2 * alone.weights


def test_the_models_own_fault_is_not_blamed_on_its_draft(caplog):
    stored = ModelSource(path=tiny("llama").gguf, draft=tiny("llama").gguf)
    with pytest.raises(puna.RequestError, match="trained on"):
        puna.fit(stored, context=10**6)
    assert not caplog.text


def test_a_num_ctx_that_cannot_be_met_is_named_at_creation_and_at_load(caplog):
    path = tiny("llama").gguf
    trained = puna.fit(path).context
    said = f"num_ctx is {trained + 1}, but the model was trained on {trained}"
    model = store.create_from_modelfile("long", f"FROM {path}\nPARAMETER num_ctx {trained + 1}", path.parent)
    assert caplog.text.count(said) == 1
    assert puna.fit(model).context == trained and caplog.text.count(said) == 2
    assert puna.fit(model, context=32).context == 32 and caplog.text.count(said) == 2
    store.delete("long")


def test_the_server_names_both_as_unused(tmp_path):
    path = tiny("llama").gguf
    (tmp_path / "draft.gguf").write_bytes(DRAFTS["unknown architecture"](path.read_bytes()))
    store.create_from_modelfile("drafted", f"FROM {path}\nDRAFT draft.gguf", tmp_path)
    body = {"model": "drafted", "prompt": "Hi", "raw": True, "options": {"num_ctx": 10**6, "num_predict": 1}}
    with serving() as running:
        response = running.http.client.post("/api/generate", json=body)
    store.delete("drafted")
    assert response.status_code == 200 and response.headers["Puna-Unused-Fields"] == "draft, options.num_ctx"
