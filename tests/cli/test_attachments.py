import os
import shlex
from pathlib import Path

import pytest

from puna.cli.attachments import attach
from puna.errors import RequestError

NAMES = ["a.png", "b.JPG", "My photo (1).jpeg", "it's.webp", "Shot at 9.41.07\u202fAM.png", "猫.png", "a.png.gif"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name in NAMES:
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    return tmp_path


def attached(message):
    text, images = attach(message, sees=True)
    return text, [image.absolute() for image in images]


@pytest.mark.parametrize("name", NAMES)
def test_every_spelling_of_a_path(folder, name):
    path = folder / name
    spellings = [name, f"./{name}", f"~/{name}", path, f'"{path}"', f"“{path}”", f"'~/{name}'", path.as_uri()]
    if os.name == "posix":
        spellings += [shlex.quote(str(path)), "".join("\\" * (c in " '()") + c for c in str(path))]
    for typed in spellings:
        assert attached(f"What is {typed} about?") == ("What is about?", [path]), typed
        assert attached(f"{typed} ") == ("", [path]), typed
        assert attached(f"Look:\n{typed}, then say.") == ("Look:\n, then say.", [path]), typed


def test_paths_among_other_text(folder):
    a = folder / "a.png"
    b = folder / "b.JPG"
    assert attached("Is a.png like b.JPG or a.png?") == ("Is like or ?", [a, b])
    assert attached(f"描述{a}的内容") == ("描述的内容", [a])
    assert attached(f"What?'{a}' '{b}'") == ("What?", [a, b])
    assert attached("See (a.png).") == ("See ().", [a])


@pytest.mark.parametrize(
    "message",
    ["What is a .png?", "c.png", "a.pngs", "a.png.txt", "data.png", "`a.png`", "```\nopen('a.png')\n```", "x\0a.png"],
)
def test_what_names_no_image_stays_text(message):
    assert attach(message, sees=False) == (message, [])


def test_an_address_is_no_path(folder):
    for address in (f"https:/{folder}/a.png", f"https://example.com{folder}/a.png", f"file://host{folder}/a.png"):
        assert attach(address, sees=True) == (address, [])


def test_a_missing_file_and_a_text_only_model_are_named(capsys):
    assert attach("See ./c.png now", sees=True) == ("See ./c.png now", [])
    assert "no file ./c.png," in capsys.readouterr().err
    with pytest.raises(RequestError, match=f"cannot take images such as {Path('a.png')}"):
        attach("See a.png", sees=False)
