import json
import signal
import subprocess

import pytest
from support.command import COMMAND, puna_command, refusal
from support.tiny import tiny
from support.vision_models import picture, vision_model

from puna.cli.terminal import harmless
from puna.options.generation import Options
from puna.options.loading import Settings

SHORT = ["--max-tokens", 8, "--temperature", 0]


def replies(*arguments, **keywords):
    out, _ = puna_command("run", *arguments, "--json", **keywords)
    return [json.loads(line) for line in out.splitlines()]


def test_streams_the_reply_and_says_that_it_was_cut(path, model):
    out, err = puna_command("run", path, "Why is", "the sky blue?", *SHORT)
    assert out.rstrip("\n") == harmless(model.chat("Why is the sky blue?", max_tokens=8, temperature=0).text).rstrip(
        "\n"
    )
    assert err == "The reply was cut: it reached --max-tokens.\n"


def test_a_full_context_is_named_and_timings_are_given(path):
    _, err = puna_command("run", path, "--raw", "Once", "--context", 32, "--ignore-eos", "--verbose")
    assert "the context of 32 tokens is full" in err
    assert err.count("tokens/s") == 2


def test_piped_input_follows_the_prompt_however_it_was_saved(path, model):
    (reply,) = replies(path, "Read:", "--system", "Be brief.", *SHORT, input="\ufeffKöln\r\nrain".encode())
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Read:\n\nKöln\nrain"}]
    expected = model.chat(turns, max_tokens=8, temperature=0)
    assert (reply["tokens"], reply["usage"]["prompt_tokens"]) == (expected.tokens, expected.usage.prompt_tokens)


def test_options_reach_the_model(path, model):
    flags = "--n 2 --seed 3 --top-k 0 --max-tokens 9 --logprobs 1 --logit-bias 70=3 --mirostat 2 --stop zz --stop yy"
    expected = model.generate(
        "Once", n=2, seed=3, top_k=0, max_tokens=9, logprobs=1, logit_bias={70: 3}, mirostat=2, stop=["zz", "yy"]
    )
    choices = replies(path, "--raw", "Once", "--no-speculate", "--threads", 1, *flags.split())
    assert [choice["tokens"] for choice in choices] == [choice.tokens for choice in expected.choices]
    assert len(choices[0]["logprobs"]) == len(choices[0]["tokens"])


def test_another_template(path, model, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }} upon")
    (reply,) = replies(path, "Once", "--chat-template", tmp_path / "t.jinja", *SHORT)
    assert reply["tokens"] == model.generate("Once upon", max_tokens=8, temperature=0).tokens


def test_every_setting_and_option_is_a_flag():
    out, _ = puna_command("run", "--help")
    for name in (*Settings.__struct_fields__, *Options.__struct_fields__):
        assert f"--{name.replace('_', '-')} " in out


def test_the_model_cannot_drive_the_terminal(path, model):
    (escape,) = model.tokenize("\x1b")
    out, _ = puna_command("run", path, "Hi", "--max-tokens", 2, "--logit-bias", f"{escape}=1000")
    assert out == "\\x1b\\x1b\n"
    assert harmless("\x07\x9b\u202e\tü\n") == "\\x07\\x9b\\u202e\tü\n"


@pytest.mark.parametrize(
    ("arguments", "input", "cause"),
    [
        ([], b"", "no prompt"),
        ([], "Hé".encode("cp1252"), "not UTF-8"),
        ([], b"sky " * 300, "the context holds 256"),
        (["Hi", "--top-p", 2], b"", "top_p"),
        (["Hi", "--threads", 0], b"", "threads"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests(path, arguments, input, cause):
    assert cause in refusal("run", path, *arguments, input=input)


@pytest.mark.parametrize("flags", ["--raw --system x", "--logprobs 1", "--logit-bias 5", "--memory lots"])
def test_flags_that_cannot_be_honoured(path, flags):
    _, err = puna_command("run", path, "Hi", *flags.split(), status=2)
    assert flags.split()[0] in err


def test_a_model_that_cannot_generate():
    assert "needs a model that" in refusal("run", tiny("bert-classifier").gguf, "Hi")


def start(*arguments):
    pipe = subprocess.PIPE
    return subprocess.Popen([*COMMAND, "run", *arguments], stdin=pipe, stdout=pipe, stderr=pipe)


def test_a_closed_pipe(path):
    with start(path, "Hi") as process:
        process.stdout.close()
        process.stdin.close()
        assert process.stderr.read() == b"Error: the output was closed\n"
    assert process.returncode == 141


def test_an_interrupt(path):
    with start(path, "--verbose") as process:
        assert process.stderr.readline().startswith(b"Loaded")  # and now it waits for input
        process.send_signal(signal.SIGINT)
        assert process.stderr.read() == b"Error: interrupted\n"
    assert process.returncode == 130


def test_the_flags_of_ollama(path, tmp_path):
    template = tmp_path / "thinker.jinja"
    template.write_text("{{ messages[0].content }} {{ reasoning_effort }}<think>{# </think> #}")
    flags = ["--chat-template", template, "--reasoning-budget", 3, "--format", '{"const": 1}', "--temperature", 0]
    out, err = puna_command("run", path, "--think", "Hi", *flags, "--hidethinking", "--nowordwrap", "--keepalive", "5m")
    assert out.strip() == "1" and err.startswith("--keepalive") and err.count("\n") == 1
    (high,), (off,) = (replies(path, "Hi", *flags, f"--think={level}") for level in ("high", "false"))
    assert high["reasoning"] and not off["reasoning"]
    assert high["usage"]["prompt_tokens"] > off["usage"]["prompt_tokens"]


def test_an_embedding_model_prints_a_vector():
    arguments = ["run", tiny("bert").gguf, "the dog " * 200, "--dimensions", 4]
    assert sum(x * x for x in json.loads(puna_command(*arguments)[0])[:4]) == pytest.approx(1)
    assert "the context holds" in refusal(*arguments, "--truncate=false")


def test_a_path_in_the_prompt_adds_its_image_and_one_in_piped_text_does_not(path, model, tmp_path):
    picture(40, 40).save(file := tmp_path / "My photo.png")
    seeing = vision_model("smolvlm").gguf
    typed, flagged = (replies(seeing, "What is this?", *words, *SHORT)[0] for words in ([file], ["--image", file]))
    assert (typed["tokens"], typed["usage"]["prompt_tokens"]) == (flagged["tokens"], flagged["usage"]["prompt_tokens"])
    assert "cannot take images" in refusal("run", path, f"What is in '{file}'?")
    (reply,) = replies(path, "What is this?", *SHORT, input=str(file).encode())
    assert reply["usage"]["prompt_tokens"] == len(model.chat_tokens(f"What is this?\n\n{file}"))
