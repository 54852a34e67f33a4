"""`puna launch`, with a stand-in for the agent. tests/agents has the real ones."""

import json
import os
import subprocess
import sys

import httpx
import psutil
import pytest
from support.command import COMMAND, refusal
from support.serving import eventually, gone, serving
from support.tiny import tiny

# It shows what it was given and what the server lets it see, and then waits for its input to end.
AGENT = f"""#!{sys.executable}
import json, os, sys, httpx
options = json.loads(os.environ["OPENCODE_CONFIG_CONTENT"])["provider"]["puna"]["options"]
key = {{"Authorization": "Bearer " + options["apiKey"]}}
statuses = [httpx.get(options["baseURL"] + "/models", headers=headers).status_code for headers in (key, {{}})]
print(json.dumps([sys.argv[1:], json.loads(os.environ["OPENCODE_CONFIG_CONTENT"]), statuses]), flush=True)
sys.stdin.read()
sys.exit(7)
"""
NOWHERE = "127.0.0.1:0"


@pytest.fixture(scope="module")
def model():
    return str(tiny("llama").gguf)


@pytest.fixture(autouse=True)
def agent(tmp_path, monkeypatch):
    (tmp_path / "opencode").write_text(AGENT)
    (tmp_path / "opencode").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OLLAMA_HOST", NOWHERE)


def launched(*arguments, **environment):
    command = [*COMMAND, "launch", "opencode", *arguments]
    process = psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | environment)
    return process, *json.loads(process.stdout.readline())


def address(config):
    return config["provider"]["puna"]["options"]["baseURL"]


def test_its_own_server_has_a_key_and_ends_with_the_agent(model):
    given = {"OPENCODE_CONFIG_CONTENT": '{"theme": "dark"}', "HTTP_PROXY": f"http://{NOWHERE}"}
    process, arguments, config, statuses = launched("--model", model, "--context", "48", "--", "-x", "a b", **given)
    assert arguments == ["-x", "a b"] and statuses == [200, 401] and config["theme"] == "dark"
    assert config["provider"]["puna"]["models"][model]["limit"]["context"] == 48
    process.communicate()
    assert process.returncode == 7
    with pytest.raises(httpx.ConnectError):
        httpx.get(address(config), trust_env=False)


def test_its_own_server_ends_when_it_is_killed(model):
    process, *_ = launched("--model", model)
    children = process.children(recursive=True)
    process.kill()
    process.communicate()
    assert len(children) > 2
    eventually(lambda: all(map(gone, children)))


def test_a_running_server_is_used_and_stays(model):
    with serving(model, "--context", 40) as running:
        process, _, config, _ = launched("--model", model, OLLAMA_HOST=running.url)
        process.communicate()
        assert address(config) == f"{running.url}/v1" and running.loaded() == [model]
        assert config["provider"]["puna"]["models"][model]["limit"]["context"] == 40


def test_a_missing_agent_or_model_is_named(model, tmp_path):
    assert "npm install -g @openai/codex" in refusal("launch", "codex", "--model", model)
    with pytest.raises(subprocess.CalledProcessError) as caught:
        subprocess.run([*COMMAND, "launch", "opencode", "-m", tmp_path / "no.gguf"], capture_output=True, check=True)
    assert b"no.gguf" in caught.value.stderr and b"Traceback" not in caught.value.stderr
