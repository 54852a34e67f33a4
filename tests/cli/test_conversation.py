import re

import pexpect
import psutil
import pytest
from support.command import COMMAND
from support.sighted import picture, sighted
from support.tiny import VARIANTS, build

from puna.files import home

ALT_ENTER, UP, READY = "\x1b\r", "\x1b[A", "\x1b[?2004h"  # the prompt switches bracketed paste on


class Chat:
    def __init__(self, *arguments):
        words = [*COMMAND[1:], "run", *map(str, arguments), "--verbose", "--temperature", "0"]
        self.terminal = pexpect.spawn(COMMAND[0], words, encoding="utf-8", dimensions=(50, 200), timeout=60)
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
    yield lambda *arguments: chats.append(Chat(*arguments)) or chats[-1]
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
    for wrong in ["parameter num_ctx 9", "parameter top_p 2", "parameter heat 1", "parameter stop 'a", "wordwrap"]:
        assert "Not set" in chat.say(f"/set {wrong}")
    assert "not a command" in chat.say("/show info")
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
    chat = start(sighted("smolvlm").gguf, "--max-tokens", 1, "--image", file)
    first = chat.tokens_of("What?")
    assert "no file" in chat.say("/image missing.png")
    chat.say(f"/image {tmp_path / 'empty.png'}")
    assert "Not sent" in chat.say("What?")
    chat.say(f"/image '{file}' ")
    assert first > 80 and chat.tokens_of("What?") >= 2 * first
