import pytest
from support.command import puna_command, refusal
from support.serving import serving


@pytest.mark.parametrize("stored", [False, True], ids=["file", "stored"])
def test_the_first_model_takes_the_alias_and_keeps_its_settings(model, stored, tmp_path, monkeypatch):
    if stored:
        monkeypatch.setenv("PUNA_HOME", str(tmp_path))
        (tmp_path / "Modelfile").write_text(f"FROM {model}")
        puna_command("create", model := "kept", "-f", tmp_path / "Modelfile")
    with serving(model, "--alias", "gpt-4o", "--chat-template", "llama2", "--threads", 1) as running:
        client = running.http.client
        assert [each["id"] for each in client.get("/v1/models").json()["data"]][:1] == ["gpt-4o"]
        for named in ({"model": "gpt-4o"}, {"model": "gpt-4o:latest"}, {}):
            asked = named | {"messages": [{"role": "user", "content": "Hi"}]}
            assert "[INST]" in client.post("/apply-template", json=asked).json()["prompt"]
        assert running.loaded() == ["gpt-4o"]


def test_an_alias_needs_a_model():
    assert "--alias" in refusal("serve", "--alias", "gpt-4o", "--port", 0)
