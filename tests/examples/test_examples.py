"""The examples, run as a user runs them, with the smallest models."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
from support.errands import CALLER, CHAT, create

pytestmark = pytest.mark.real

EXAMPLES = Path(__file__).parents[2] / "examples"


def lines(script, model):
    command = [sys.executable, EXAMPLES / script, "--model", model]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()


def test_retrieval():
    passage, answer = lines("retrieval.py", CHAT)[:2]
    assert passage == "Passage: A book may be kept for three weeks, and renewed twice." and "three weeks" in answer


def test_agent():
    create(CALLER)
    call, answer = lines("agent.py", CALLER)
    assert call == "Called weather with {'city': 'Paris'}: Sunny, 23 degrees" and "23 degrees" in answer


def test_extraction():
    assert lines("extraction.py", CHAT) == ["Person(name='Ada Lovelace', age=36, city='London')"]


def test_notebook(monkeypatch):
    monkeypatch.setenv("MODEL", CHAT)
    notebook = nbformat.read(EXAMPLES / "tour.ipynb", as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in code)
    nbclient.execute(notebook)
    shown = {cell.id: "".join(out.get("text") or out.data["text/plain"] for out in cell.outputs) for cell in code}
    assert "Paris" in shown["stream"]
    assert re.search(r"Rome.*\n[1-9]\d+ of \d+ prompt tokens were cached", shown["cache"], re.S)
    assert next(iter(ast.literal_eval(shown["logprobs"]))) == " time"
    assert re.findall("Tokyo|Cairo|Madrid", shown["together"]) == ["Tokyo", "Cairo", "Madrid"]
    itself, kitten, taxes = map(float, re.findall(r"-?\d\.\d*", shown["embeddings"]))
    assert itself == 1 and kitten > 0.5 > taxes
