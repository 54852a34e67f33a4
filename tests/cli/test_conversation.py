import re
from itertools import pairwise

import pexpect
import psutil
import pytest
from support.command import COMMAND
from support.serving import serving
from support.tiny import VARIANTS, build, tiny
from support.vision_models import picture, vision_model

from puna import store
from puna.cli.editor import is_open, unquoted
from puna.files import home

ALT_ENTER, UP, READY = "\x1b\r", "\x1b[A", "\x1b[?2004h"  # the prompt switches bracketed paste on


class Chat:
    def __init__(self, *arguments, columns=200):
        words = [*COMMAND[1:], "run", *map(str, arguments), "--verbose", "--temperature", "0"]
        self.terminal = pexpect.spawn(COMMAND[0], words, encoding="utf-8", dimensions=(50, columns), timeout=60)
        self.terminal.delaybeforesend = None
        self.wait()

    def wait(self):
        self.terminal.expect_exact(READY)
        return self.terminal.before

    def say(self, keys):
        self.terminal.send(keys + "\r")
        return self.wait()

    def tokens_of(self, keys):
        return int(re.search(r"Prompt: (\d+) tokens", self.say(keys))[1])

    def leave(self, keys):
        self.terminal.send(keys)
        self.terminal.expect(pexpect.EOF)
        self.terminal.close()
        assert self.terminal.exitstatus == 0


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("PROMPT_TOOLKIT_NO_CPR", "1")
    chats = []
    yield lambda *arguments, **keywords: chats.append(Chat(*arguments, **keywords)) or chats[-1]
    for chat in chats:
        chat.terminal.close(force=True)


def test_turns_lines_and_history(start, path, model):
    alone = model.chat("blue\nsky", max_tokens=1).usage.prompt_tokens
    chat = start(path, "--max-tokens", 3)
    assert chat.tokens_of(f"blue{ALT_ENTER}sky") == alone
    assert chat.tokens_of("more") > alone
    assert "not a command" in chat.say("/fly")
    chat.say("/clear")
    assert chat.tokens_of('"""\rblue\rsky\r"""') == alone
    chat.leave("\x04")

    chat = start(path, "--max-tokens", 3)
    chat.terminal.expect_exact(">>>")
    chat.terminal.send(UP)
    chat.terminal.expect_exact("sky")
    assert chat.tokens_of("") == alone
    chat.leave("/bye\r")
    assert (home() / "history").stat().st_mode & 0o077 == 0


def test_settings_change_later_replies(start, path, model):
    chat = start(path, "--max-tokens", 3, "--ignore-eos")
    chat.say("/SET system Be Brief.")
    chat.say("/set parameter num_predict 5")
    for wrong in ["parameter num_ctx x", "parameter top_p 2", "parameter heat 1", "parameter stop 'a", "think hard"]:
        assert "Not set" in chat.say(f"/set {wrong}")
    asked = model.chat_tokens([{"role": "system", "content": "Be Brief."}, {"role": "user", "content": "sky"}])
    screen = chat.say("sky")
    assert f"Prompt: {len(asked)} tokens" in screen and "Reply: 5 tokens" in screen
    chat.say("/set quiet")
    assert "Reply:" not in chat.say("sky")
    chat.leave("\x04")


def test_history_can_be_switched_off(start, path, monkeypatch):
    monkeypatch.setenv("OLLAMA_NOHISTORY", "1")
    (home() / "history").unlink(missing_ok=True)
    chat = start(path, "--max-tokens", 1)
    chat.say("a secret")
    chat.leave("\x04")
    assert not (home() / "history").exists()

    monkeypatch.delenv("OLLAMA_NOHISTORY")
    chat = start(path, "--max-tokens", 1)
    for entry in ("/set nohistory", "a secret", "/set history", "a greeting"):
        chat.say(entry)
    assert re.findall(r"a \w+", (home() / "history").read_text()) == ["a greeting"]


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_FSIZE"), reason="needs to limit another process")
def test_a_full_disk_does_not_end_a_conversation(start, path):
    chat = start(path, "--max-tokens", 3)
    psutil.Process(chat.terminal.pid).rlimit(psutil.RLIMIT_FSIZE, (0, 0))
    assert chat.tokens_of("blue") < chat.tokens_of("sky")
    chat.leave("/bye\r")


def test_a_conversation_that_outgrows_the_context_carries_on(start, path):
    chat = start(path, "--max-tokens", 3, "--context", 100)
    screens = [chat.say("the sky") for _ in range(8)]
    assert all("Reply:" in screen for screen in screens)
    assert "outgrew the context" not in screens[1] and any("outgrew the context" in screen for screen in screens)
    assert not any("outgrew" in first and "outgrew" in second for first, second in pairwise(screens))
    assert "Not sent" in chat.say("sky " * 200)
    assert "Reply:" in chat.say("the sky")
    chat.leave("\x04")


def test_an_interrupt_stops_only_the_reply(start, model):
    endless = build(VARIANTS["llama"].but(max_position_embeddings=1 << 17)).gguf
    (letter,) = model.tokenize("Z")
    chat = start(endless, "--logit-bias", f"{letter}=1000", "--no-speculate")
    chat.terminal.send("go\r")
    chat.terminal.expect_exact("ZZZ")
    chat.terminal.sendintr()
    assert "Stopped." in chat.wait()
    assert "Alt-Enter" in chat.say("/help")
    chat.leave("\x04")


def test_an_image_goes_with_the_next_message_and_stays(start, tmp_path):
    picture(40, 40).save(file := tmp_path / "My photo.png")
    (tmp_path / "empty.png").touch()
    chat = start(vision_model("smolvlm").gguf, "--max-tokens", 1, "--image", file)
    first = chat.tokens_of("What?")
    assert "no file" in chat.say("/image missing.png")
    chat.say(f"/image {tmp_path / 'empty.png'}")
    assert "Not sent" in chat.say("What?")
    chat.say(f"/image '{file}' ")
    assert first > 80 and chat.tokens_of("What?") >= 2 * first
    chat.say("/clear")
    assert chat.tokens_of(f"{tmp_path}/My\\ photo.png What?") == first
    assert "the images" in chat.say("/save seeing")
    chat.say("/load seeing")
    assert "Reply:" in chat.say(f"'{file}'")
    chat.say(f"/load {tiny('llama').gguf}")
    screen = chat.say(f"What is '{file}'?")
    assert "cannot take images" in screen and "Reply:" not in screen
    store.delete("seeing")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ('"""one"""', "one"),
        ('"""one\ntwo"""', "one\ntwo"),
        (' """\n\none\n\n/bye\n""" ', "one\n\n/bye"),
        ('"""\ndef f():\n    """Doc\n    """\n"""', 'def f():\n    """Doc\n    """'),
        ('"""\nWhat is """ for?\n"""', 'What is """ for?'),
        ('"""one""" is a string', '"""one""" is a string'),
        ('What is """ for?', 'What is """ for?'),
    ],
)
@pytest.mark.parametrize("command", ["", "/Set  system "])
def test_triple_quotes_stay_open_until_their_last_line(command, typed, meant):
    lines = (command + typed).split("\n")
    assert [is_open("\n".join(lines[: i + 1])) for i in range(len(lines))] == [True] * (len(lines) - 1) + [False]
    assert unquoted(typed) == meant


def test_a_session_is_shown_saved_and_loaded(start, path, model):
    chat = start(path, "--max-tokens", 3, "--regex", "yes")
    assert "Reply:" not in chat.say('/set system """\rBe brief.\r\r  Be kind.\r"""')
    chat.say("/set parameter num_ctx 128")
    chat.say("sky")
    assert "Be brief.\r\n\r\n  Be kind.\r\n" in chat.say("/show system")
    assert re.search(r"num_ctx +128\s+num_predict +3\s+temperature +0\s", chat.say("/show parameters"))
    assert re.search(r"architecture +llama", chat.say("/show info"))
    assert "not a model's name" in chat.say("/save two words")
    assert "left out: regex" in chat.say("/save kept")
    for unusable in ("absent", tiny("bert").gguf, __file__):
        assert "Not loaded" in chat.say(f"/load {unusable}")
    turns = [("system", "Be brief.\n\n  Be kind."), ("user", "sky"), ("assistant", "yes"), ("user", "sea")]
    asked = len(model.chat_tokens([{"role": role, "content": text} for role, text in turns]))
    assert chat.tokens_of("sea") == asked

    chat.say(f"/load '{path}'")
    assert chat.tokens_of("sea") == len(model.chat_tokens("sea"))
    assert "kept:latest" in chat.say("/list")
    assert ">>> sky\r\nyes\r\n" in chat.say("/load kept")
    assert chat.tokens_of("sea") == asked
    chat.say("/save kept")
    saved = store.find("kept")
    assert saved.parameters == {"num_ctx": 128, "num_predict": 3, "temperature": 0}
    assert [message["content"] for message in saved.messages] == ["sky", "yes", "sea", "yes"]
    assert any("outgrew the context" in screen for screen in map(chat.say, ["sea"] * 12))
    store.delete("kept")


def test_a_session_is_saved_on_the_named_server_too(start, path, tmp_path, monkeypatch):
    with serving(PUNA_HOME=str(tmp_path)) as server:
        monkeypatch.setenv("OLLAMA_HOST", server.url)
        chat = start(path, "--max-tokens", 3, "--regex", "yes", "--system", "Be brief.")
        chat.say("sky")
        chat.say("/save shared")
        shown = server.http.client.post("/api/show", json={"model": "shared"}).json()
        assert (shown["system"], [turn["content"] for turn in shown["messages"]]) == ("Be brief.", ["sky", "yes"])
        assert "shared:latest" in chat.say("/list")
        assert "Loaded shared" in chat.say("/load shared")
    store.delete("shared")


def test_replies_are_wrapped_to_the_window(start, path, model):
    (word,) = model.tokenize(" the")
    chat = start(path, "--max-tokens", 12, "--logit-bias", f"{word}=1000", "--no-speculate", columns=20)
    assert "\r\nthe the the the the\r\n" in chat.say("go")
    chat.say("/set nowordwrap")
    assert " the" * 11 in chat.say("go")
