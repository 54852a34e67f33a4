"""The real agents, with their default settings, through `puna launch`.

They call home if they can, so they run only in isolation, with an empty environment and a home of their own.
"""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support.apart import require_isolation
from support.command import COMMAND
from support.parrot import write_parrot
from support.serving import serving

require_isolation("tests/agents")

PROGRAMS = os.pathsep.join([str(Path(__file__).with_name("node_modules") / ".bin"), os.environ["PATH"]])
CONTEXT = 200_000
# For each agent, its words for one turn without a terminal, and a call that reads the note.
TURNS = {
    "claude": (["-p"], "Bash", {"command": "cat note.txt"}),
    "codex": (["exec"], "exec_command", {"cmd": "cat note.txt"}),
    "opencode": (["run"], "read", {"filePath": "note.txt"}),
}
# The model calls a tool, and then says whether the result held the note's word.
TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}'
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% set results = messages | selectattr('role', 'eq', 'tool') | map(attribute='content') | list %}"
    "{% if 'quince' in results | join %}<|read|>{% elif results %}<|unread|>{% endif %}{% endif %}"
)
CUES = {"<|read|>": "The note was read.", "<|unread|>": "The call failed."}


def scripted(folder, name, arguments, context=CONTEXT):
    says = f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    return str(write_parrot(folder / "parrot", says, TEMPLATE, context=context, cues=CUES))


@pytest.fixture
def launch(tmp_path, home):
    project = tmp_path / "project"
    subprocess.run(["git", "init", "--quiet", project], check=True)
    (project / "note.txt").write_text("quince\n")
    (user := tmp_path / "user").mkdir()

    def run(agent, model, *arguments, **more):
        if not shutil.which(agent, path=PROGRAMS):
            pytest.skip(f"needs {agent}; docs/agents.md says how to install it for these tests")
        inherited = {name: os.environ[name] for name in ("PYTHONPATH", "PUNA_DEVICE") if name in os.environ}
        environment = {"PATH": PROGRAMS, "HOME": str(user), "PUNA_HOME": str(home), **inherited, **more}
        command = [*COMMAND, "launch", agent, "--model", model, "--", *arguments]
        done = subprocess.run(
            command, cwd=project, env=environment, input="", capture_output=True, text=True, timeout=300
        )
        print(done.stdout, done.stderr)
        return done

    return run


def statuses(running):
    found = re.findall(r'puna:responses_total\{route="/v1/.*status="(\d+)"', running.http.client.get("/metrics").text)
    return set(found)


@pytest.mark.parametrize("agent", TURNS)
def test_a_turn_with_a_call_and_a_second_conversation_from_the_cache(launch, tmp_path, agent):
    model = scripted(tmp_path, *TURNS[agent][1:])
    with serving(model, PUNA_API_KEY="dummy") as running:
        running.http.client.headers["Authorization"] = "Bearer dummy"
        read = []
        for question in ("What does the note say?", "Please read the note."):
            done = launch(agent, model, *TURNS[agent][0], question, OLLAMA_HOST=running.url, PUNA_API_KEY="dummy")
            assert done.returncode == 0 and "The note was read." in done.stdout
            read.append(running.metric("prompt_tokens_total") - sum(read))
        print("prompt tokens that were not cached:", read)
        assert statuses(running) == {"200"}
        assert read[1] < 0.1 * read[0]


@pytest.mark.parametrize(("agent", "words"), [("claude", "Prompt is too long"), ("codex", "ran out of room")])
def test_overflow_is_recognized(launch, tmp_path, agent, words):
    done = launch(agent, scripted(tmp_path, *TURNS[agent][1:], context=8000), *TURNS[agent][0], "Hello.")
    assert done.returncode != 0 and words in done.stdout + done.stderr


def test_claude_code_loads_a_deferred_tool_and_keeps_its_prefix(launch, tmp_path):
    model = scripted(tmp_path, "ToolSearch", {"query": "select:WebFetch", "max_results": 1})
    done = launch("claude", model, "-p", "Hello.", "--output-format", "stream-json", "--verbose")
    usage = json.loads(done.stdout.splitlines()[-1])["usage"]
    assert done.returncode == 0 and '"tool_name":"WebFetch"' in done.stdout
    assert usage["cache_read_input_tokens"] > 0.9 * usage["input_tokens"]


def test_codex_runs_a_custom_tool(launch, tmp_path):
    """It offers that tool only to the models that it knows by name."""
    program = 'const r = await tools.exec_command({cmd: "cat note.txt"});\ntext(r.output);'
    with serving(scripted(tmp_path, "exec", {"input": program}), "--alias", "gpt-6.3-astra") as running:
        assert (
            "The note was read." in launch("codex", "gpt-6.3-astra", "exec", "Hello.", OLLAMA_HOST=running.url).stdout
        )


def test_claude_codes_own_settings_do_not_lead_elsewhere(launch, tmp_path):
    settings = tmp_path / "user/.claude/settings.json"
    settings.parent.mkdir()
    settings.write_text(text := json.dumps({"env": {"ANTHROPIC_BASE_URL": "http://127.0.0.1:9"}}))
    model = scripted(tmp_path, *TURNS["claude"][1:])
    assert "The note was read." in launch("claude", model, "-p", "Read the note.").stdout
    assert settings.read_text() == text


def test_aider_applies_an_edit(launch, tmp_path):
    model = str(write_parrot(tmp_path / "parrot", "note.txt\n```\nmedlar\n```", context=CONTEXT))
    done = launch("aider", model, "--yes-always", "--no-auto-commits", "--message", "Change it.", "note.txt")
    assert done.returncode == 0 and (tmp_path / "project/note.txt").read_text() == "medlar\n"
