import os
import re
from pathlib import Path

import numpy as np
import pytest
from text import peers, samples
from transformers.utils.chat_template_utils import render_jinja_template

from puna.chat import ChatTemplate
from puna.errors import RequestError
from puna.text import Tokenizer

TEMPLATES = sorted(Path(os.environ.get("PUNA_TEST_DATA", "absent")).glob("templates/*.jinja"))
SPECIAL = re.compile(r"<[|｜][\w▁:\"]+[|｜]>|\[/?[A-Z_]+\]|<\|\w+>|<\w+\|>|<(?:start|end)_of_turn>")
MARKER = re.compile(r"</?[\w:]+>")
# What some templates need and transformers does not allow: changing a list, and an iterator as JSON.
THEIR_LIMITS = ("unsafe", "generator is not JSON serializable")


def conversations(text):
    """Messages and tools, with `text` wherever a user or a tool could put it."""
    properties = {"city": {"type": "string", "description": text}, text: {"type": "integer", "description": "Days"}}
    schema = {"type": "object", "properties": properties, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "weather", "description": text, "parameters": schema}}]
    call = {
        "id": "abcdefghi",
        "type": "function",
        "function": {"name": "weather", "arguments": {"city": text, text: 2}},
    }
    system = {"role": "system", "content": "Be brief."}
    user = {"role": "user", "content": text}
    reply = {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nHello."}
    calling = {"role": "assistant", "content": "", "reasoning_content": "Look it up.", "tool_calls": [call]}
    result = {"role": "tool", "name": "weather", "tool_call_id": "abcdefghi", "content": text}
    return [([user], None), ([system, user, reply, user], None), ([user], tools), ([user, calling, result], tools)]


def tokenizer_for(source, ends=()):
    """Every tag in the template is a special token."""
    controls = ["<s>", "</s>", "<|user|>", "<|system|>", *sorted(set(SPECIAL.findall(source)))]
    markers = sorted({"<think>", "</think>", *MARKER.findall(source)} - set(controls))
    keys = samples.byte_level([*controls, *ends], markers, bos_token_id=256, eos_token_id=257)
    return samples.build(keys | {"eos_token_ids": np.array([257, *map(keys["tokens"].index, ends)])})


def their_text(source, messages, tools):
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    return render_jinja_template([messages], tools, chat_template=source, add_generation_prompt=True, **tokens)[0][0]


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_public_template(path):
    source = path.read_text(encoding="utf-8")
    tokenizer = tokenizer_for(source)
    template = ChatTemplate(source, tokenizer)
    rendered = 0
    attack = " ".join(tokenizer.vocabulary.controls | tokenizer.vocabulary.markers)
    for (messages, tools), (hostile, hostile_tools) in zip(conversations(' Is a[0] < "é"?\n'), conversations(attack)):
        try:
            expected = their_text(source, messages, tools)
        except Exception as error:
            if not any(limit in str(error) for limit in THEIR_LIMITS):
                with pytest.raises(RequestError):
                    template.prompt(messages, tools=tools)
            continue
        prompt = template.prompt(messages, tools=tools)
        if "functionary" in path.name:  # it escapes HTML by accident, which passes over the hidden brackets
            expected = expected.replace("&lt;", "<")
        assert prompt.text == expected
        assert prompt.tokens == tokenizer.tokenize(expected, parse_special=True)
        attacked = template.prompt(hostile, tools=hostile_tools)
        assert [token for token in attacked.tokens if token > 255] == [token for token in prompt.tokens if token > 255]
        assert tokenizer.detokenize(attacked.tokens, special=True) == attacked.text
        rendered += 1
    template.close()
    assert rendered


@pytest.mark.parametrize(
    "name",
    ["byte_level", "llama", "gemma", pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.real)],
)
def test_ordinary_conversations_give_the_same_tokens(name):
    theirs, metadata = peers.load(name)
    source = theirs.chat_template if "/" in name else "{{ bos_token }}" + theirs.chat_template + "<|im_end|> done"
    template = ChatTemplate(source, Tokenizer(metadata))
    for seed in range(40):
        roles = ["system", "user", "assistant", "user"][seed % 2 :]
        messages = [{"role": role, "content": samples.random_text(f"{seed}{role}", 25)} for role in roles]
        expected = theirs.apply_chat_template(messages, chat_template=source, add_generation_prompt=True)
        assert template.prompt(messages).tokens == expected["input_ids"]
    template.close()
