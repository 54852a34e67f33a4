"""Files and models as people really bring them. Each test makes its own tiny model, and needs no network."""

import hashlib
import json
import os
import subprocess
import uuid

import pytest
from support.command import COMMAND
from support.parrot import write_parrot


@pytest.fixture
def puna(tmp_path):
    def run(*arguments, **variables):
        environment = os.environ | {"HF_HUB_OFFLINE": "1"} | variables
        done = subprocess.run(
            [*COMMAND, *arguments], cwd=tmp_path, env=environment, input="", capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture
def parrot(tmp_path):
    return lambda *arguments, **more: "./" + write_parrot(tmp_path / "parrot", *arguments, **more).name


@pytest.fixture
def answer(puna):
    return lambda model, *flags: puna("run", model, "Lamp on.", "--temperature", "0", "--max-tokens", "8", *flags)


@pytest.fixture
def calls(answer, lamp_tool, tmp_path):
    """The tool calls in a model's reply, and why it ended."""

    def read(model):
        (tmp_path / "tools.json").write_text(json.dumps([lamp_tool["function"]]))
        reply = json.loads(answer(model, "--tools", "@tools.json", "--json"))
        return [(call["name"], call["arguments"]) for call in reply["tool_calls"]], reply["finish_reason"]

    return read


@pytest.fixture
def ollama_blob(tmp_path):
    """Stores bytes in a folder laid out as Ollama's, and describes them as a manifest does."""

    def store(kind, data):
        digest = hashlib.sha256(data).hexdigest()
        folder = tmp_path / "ollama" / "blobs"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"sha256-{digest}").write_bytes(data)
        return {"mediaType": f"application/vnd.{kind}", "digest": f"sha256:{digest}", "size": len(data)}

    return store


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])  # the first is the control
def test_modelfile_as_powershell_saves_it(puna, parrot, tmp_path, encoding):
    """ollama/ollama/issues/4503: `>` in Windows PowerShell writes UTF-16 with a byte-order mark, which Ollama reads."""
    (tmp_path / "Modelfile").write_bytes(f"FROM {parrot()}\r\nSYSTEM Sé breve.\r\n".encode(encoding))
    puna("create", "saved")
    assert puna("show", "saved", "--system").strip() == "Sé breve."


def test_modelfile_with_a_from_line_for_each_shard(puna, answer, parrot, tmp_path):
    """ollama/ollama/issues/3687. The same Modelfile works when OLLAMA_HOST names a puna server."""
    puna("convert", parrot(), "-o", "whole.gguf")
    shards = puna("split", "whole.gguf", "part", "--max-tensors", "6").split()
    assert len(shards) == 2
    (tmp_path / "Modelfile").write_text("".join(f"FROM ./{shard}\n" for shard in shards))
    puna("create", "joined")
    assert answer("joined").strip() == "Hello there."


@pytest.mark.parametrize("file", ["plain.gguf", "tuned [v2].gguf"])  # the first is the control
def test_oddly_named_file_is_created_on_a_server(puna, parrot, tmp_path, base_url, file):
    """Found while trying ollama/ollama-js/issues/204. The same Modelfile works without a server."""
    puna("convert", parrot(), "-o", file)
    (tmp_path / "Modelfile").write_text(f'FROM "./{file}"\n')
    name = f"case-{uuid.uuid4().hex[:8]}"
    puna("create", name, OLLAMA_HOST=base_url)
    listed = puna("list", OLLAMA_HOST=base_url)
    puna("rm", name, OLLAMA_HOST=base_url)
    assert name in listed


def test_folder_whose_only_weights_have_another_name(answer, parrot):
    """ollama/ollama/issues/6273."""
    assert answer(parrot(weights="tuned.safetensors")).strip() == "Hello there."


REASONING = (
    "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}'
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)


@pytest.mark.parametrize("close", ["</think>\n\n", ""], ids=["closed", "unclosed"])  # the first is the control
def test_call_that_ends_reasoning_is_a_call(calls, parrot, close):
    """ollama/ollama/issues/14745: Qwen3.5 often goes from its reasoning to a call without closing it."""
    says = f'It is dark.\n{close}<tool_call>\n{{"name": "set_lamp", "arguments": {{"on": true}}}}\n</tool_call>'
    assert calls(parrot(says, REASONING)) == ([("set_lamp", {"on": True})], "tool_calls")


def test_granite_3_call_is_parsed(calls, parrot):
    """ibm-granite-granite-3.3-2B-Instruct.jinja lists tools and names its mark for calls, but writes no calls."""
    template = (
        "{% if tools %}<|start_of_role|>system<|end_of_role|>"
        "To call tools, write <|tool_call|> and a JSON list.<|im_end|>\n"
        "<|start_of_role|>available_tools<|end_of_role|>{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}"
    )
    says = '<|tool_call|>[{"name": "set_lamp", "arguments": {"on": true}}]'
    assert calls(parrot(says, template)) == ([("set_lamp", {"on": True})], "tool_calls")


def test_thinking_is_on_where_the_template_leaves_it_off(answer, parrot):
    """Gemma 4's template thinks only if told to. Ollama and llama.cpp both tell it, unless the request says not to."""
    template = REASONING.replace(
        "assistant\n<think>\n{% endif %}", "assistant\n{% if enable_thinking %}<think>\n{% endif %}{% endif %}"
    )
    reply = json.loads(answer(parrot("It is dark.\n</think>\n\nDone.", template), "--json"))
    assert (reply["reasoning"].strip(), reply["text"].strip()) == ("It is dark.", "Done.")


def test_model_without_a_template_continues_the_prompt(answer, parrot):
    """As Ollama does with GPT-2 or any base model."""
    assert answer(parrot(template=None)).strip() == "Hello there."


@pytest.mark.parametrize("layout", ["plain", "unknown draft", "second layout"])  # the first is the control
def test_model_in_ollamas_folder(puna, parrot, ollama_blob, tmp_path, layout):
    """Ollama's gemma4 comes with a draft of another architecture, and newer releases list models under manifests-v2."""
    puna("convert", parrot(), "-o", "model.gguf")
    weights = (tmp_path / "model.gguf").read_bytes()
    layers = [ollama_blob("ollama.image.model", weights)]
    if layout == "unknown draft":
        layers.append(ollama_blob("ollama.image.draft", weights.replace(b"llama", b"novel")))
    config = ollama_blob("docker.container.image.v1+json", b"{}")
    folder = "manifests-v2/ollama.com" if layout == "second layout" else "manifests/registry.ollama.ai"
    (manifest := tmp_path / "ollama" / folder / "library/kept/latest").parent.mkdir(parents=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "config": config, "layers": layers}))
    said = puna("run", "kept", "Hi", "--temperature", "0", OLLAMA_MODELS=str(tmp_path / "ollama"))
    assert said.strip() == "Hello there."
