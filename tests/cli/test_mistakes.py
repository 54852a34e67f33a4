"""What a newcomer is told."""

import socket

import click
from support.command import puna_command, refusal

from puna.cli import main


def test_every_flag_has_help():
    for verb in main.list_commands(click.Context(main)):
        command = main.get_command(click.Context(main), verb)
        flags = [flag for flag in command.get_params(click.Context(command)) if isinstance(flag, click.Option)]
        assert [flag.name for flag in flags if not flag.hidden and (flag.help or "[").startswith("[")] == [], verb


def test_help_is_also_a_command():
    assert puna_command("help", "cp") == puna_command("cp", "--help")
    assert puna_command("help") == puna_command("--help")


def test_a_misspelt_command_or_flag():
    assert "Did you mean 'run'?" in puna_command("rnu", "model", status=2)[1]
    assert "--temperature" in puna_command("run", "model", "--temp", 0, status=2)[1]


def test_a_misspelt_model(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PUNA_HOME", str(tmp_path))
    (tmp_path / "Modelfile").write_text(f"FROM {path}")
    puna_command("create", "brief:1b", "-f", tmp_path / "Modelfile")
    assert "nearest stored model is brief:1b" in refusal("run", "breif", "Hi")
    assert "nearest stored model is brief:1b" in refusal("show", "brief")
    assert "nearest" not in refusal("show", "other")


def test_a_folder_that_is_no_model(tmp_path):
    assert "has no config.json" in refusal("run", tmp_path, "Hi")


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "stop Ollama" in refusal("serve", "--port", taken.getsockname()[1])
