"""What is made from the tables of options and settings. Run this file to rewrite the tables of docs/python.md."""

import inspect
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

import puna
from puna.options import ChatKeywords, FitKeywords, GenerateKeywords, LoadKeywords
from puna.options.generation import ConstraintKeywords, EngineKeywords, InfillKeywords, SaltKeywords, TemplateKeywords
from puna.options.table import Api, by_alias, rows

DOCS = Path(__file__).parents[2] / "docs"
EVERY_ROW = rows(GenerateKeywords) | rows(ChatKeywords) | rows(LoadKeywords)


def markdown_row(option):
    star = "*" if "gguf" in option.aliases else ""
    is_code = isinstance(option.default, bool | str | list) and option.shown_default != "none"
    default = f"`{option.shown_default}`" if is_code else option.shown_default
    return f"| `{option.name}`{star} | {default} | {option.help_with_choices} |\n"


def with_current_tables(page):
    for heading, options in {
        "Setting": rows(LoadKeywords),
        "Option": rows(SaltKeywords) | rows(EngineKeywords),
    }.items():
        head = f"| {heading} | Default | Meaning |\n|---|---|---|\n"
        before, after = page.split(head)
        page = before + head + "".join(map(markdown_row, options.values())) + after[after.index("\n\n") + 1 :]
    return page


def test_the_tables_of_the_manual_are_current():
    page = (DOCS / "python.md").read_text(encoding="utf-8")
    assert page == with_current_tables(page), "run: python tests/api/test_option_tables.py"


def test_the_manual_lists_the_options_for_structure():
    table = (DOCS / "structured.md").read_text(encoding="utf-8").split("| Option |")[1].split("\n\n")[0]
    listed = {name for line in table.splitlines()[2:] for name in re.findall(r"`(\w+)`", line.split("|")[1])}
    assert listed == {*rows(ConstraintKeywords), *rows(InfillKeywords), *rows(TemplateKeywords)} - {"images"}


@pytest.mark.parametrize("option", EVERY_ROW.values(), ids=EVERY_ROW)
def test_a_row_is_consistent(option):
    assert option.aliases.keys() <= set(get_args(Api))
    assert option.neutral is not None or not (option.effect or option.sampler or option.negative_is_neutral)


def test_the_names_of_llama_cpp_python_are_its_arguments():
    for method in (puna.compat.Llama.create_completion, puna.compat.Llama.create_chat_completion):
        assert by_alias(GenerateKeywords, "llama-cpp-python").keys() <= inspect.signature(method).parameters.keys()


@pytest.mark.parametrize(
    ("table", "names"),
    [
        (GenerateKeywords, "generate stream agenerate astream"),
        (ChatKeywords, "chat achat achat_stream"),
        (LoadKeywords, "load"),
        (FitKeywords, "fit"),
    ],
)
def test_docstrings_describe_each_keyword(table, names):
    for name in names.split():
        text = inspect.getdoc(getattr(puna.Model, name, None) or getattr(puna, name))
        assert re.findall(r"^ +(\w+): .+ Default: ", text, re.MULTILINE) == list(rows(table))


def test_the_tables_need_neither_numpy_nor_the_engine():
    script = "import sys, puna.options; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "puna.options.loading" in imported and not {"numpy", "puna.engine", "puna.api"} & set(imported)


SCRIPT = """\
import puna
from puna.options import ChatKeywords

model = puna.load("a.gguf", kv_type="q8_0", threads=None, adapters=["b.gguf"])
shared: ChatKeywords = {"temperature": 0, "stop": ["a"], "logit_bias": {5: -1}}
text: str = model.chat("Hi", **shared).text
pieces = [piece.text for piece in model.chat("Hi", stream=True, tools=[len], seed=None)]
model.generate("Hi", stop="a", suffix="b", schema={"type": "object"})
model.generate("Hi", temprature=1)  # wrong
model.generate("Hi", top_k="many")  # wrong
model.generate("Hi", tools=[len])  # wrong
model.chat("Hi", suffix="a")  # wrong
model.astream("Hi", mirostat=3)  # wrong
model.embed("Hi", normalise=False)  # wrong
puna.load("a.gguf", kv_type="q5_0")  # wrong
puna.fit("a.gguf", threads=2)  # wrong
"""


def test_a_type_checker_finds_the_wrong_options_in_a_script(tmp_path):
    pytest.importorskip("mypy")
    # The tables and the signatures are all that matter. Skipping the rest of puna and NumPy keeps this quick.
    followed = "puna,puna.api,puna.api.model,puna.api.loading,puna.api.encoding,puna.options.*,puna.validation"
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {Path(puna.__file__).parents[1]}\nfollow_imports = skip\n"
        f"[mypy-{followed}]\nfollow_imports = silent\n"
        "[mypy-numpy.*]\nfollow_imports_for_stubs = True\n"
    )
    (tmp_path / "script.py").write_text(SCRIPT)
    said = subprocess.run([sys.executable, "-m", "mypy", "script.py"], cwd=tmp_path, capture_output=True, text=True)
    refused = {int(line) for line in re.findall(r"^script\.py:(\d+): error", said.stdout, re.MULTILINE)}
    assert refused == {i for i, line in enumerate(SCRIPT.splitlines(), 1) if line.endswith("# wrong")}, said.stdout


if __name__ == "__main__":
    manual = DOCS / "python.md"
    manual.write_text(with_current_tables(manual.read_text(encoding="utf-8")), encoding="utf-8")
