"""Options and replies."""

import math
from types import MappingProxyType

import numpy as np
import pytest
import torch
from support import relative_error
from support.edits import loaded_with
from support.stepping import bits, ids
from support.tiny import DECODERS, GENERATORS, long, tiny
from support.vocabularies import CHAT_TEMPLATE

import puna
from puna.graph.step import SAMPLING
from puna.options.generation import Options

PROMPT = ids(10)
PLAIN = {"max_tokens": 40, "seed": 1, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def model():
    with puna.load(tiny("llama").gguf) as model:
        yield model


def test_greedy_tokens_and_logprobs_are_those_of_transformers(model):
    reply = model.generate(PROMPT, max_tokens=20, temperature=0, logprobs=5, cache=False)
    expected = torch.tensor(tiny("llama").reference(PROMPT + reply.tokens)[9:-1]).log_softmax(1).topk(5)
    assert [list(x.top) for x in reply.logprobs] == expected.indices.tolist()
    assert relative_error([list(x.top.values()) for x in reply.logprobs], expected.values.numpy()) < 1e-3
    assert [(x.token, x.logprob) for x in reply.logprobs] == [next(iter(x.top.items())) for x in reply.logprobs]
    assert (reply.text, reply.finish_reason) == (model.detokenize(reply.tokens), "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.cached_tokens) == (10, 20, 0)


def test_pieces_add_up_to_the_reply(model):
    *pieces, last = model.stream(PROMPT, **PLAIN)
    assert "".join(piece.text for piece in [*pieces, last]) == model.generate(PROMPT, **PLAIN).text
    assert {piece.finish_reason for piece in pieces} == {None} and last.usage.completion_tokens == 40


@pytest.mark.parametrize("seed", [None, -1])
def test_without_a_seed_replies_differ(model, seed):
    assert len({tuple(model.generate(PROMPT, **PLAIN | {"seed": seed}).tokens) for _ in range(3)}) == 3


def test_stop_strings_cut_the_text_and_an_unfinished_one_loses_none(model):
    whole = model.generate(PROMPT, **PLAIN).text
    for stop in (whole[i : i + 7] for i in range(0, len(whole) - 7, 5)):
        reply = model.generate(PROMPT, stop=stop, **PLAIN)
        assert (reply.text, reply.finish_reason) == (whole[: whole.index(stop)], "stop")
    assert model.generate(PROMPT, stop=[whole[-5:] + "never"], **PLAIN).text == whole


def test_end_tokens_and_bias(model):
    end = model.tokenizer.eos
    reply = model.generate(PROMPT, logit_bias={end: 100})
    assert (reply.text, reply.tokens, reply.finish_reason) == ("", [end], "stop")
    assert model.generate(PROMPT, logit_bias={end: 100, 50: 50}, **PLAIN).tokens == [50] * 40
    first = model.generate(PROMPT, **PLAIN).tokens[0]
    assert first not in model.generate(PROMPT, logit_bias={first: -math.inf}, **PLAIN).tokens


def test_every_listed_end_token_ends_a_reply():
    with loaded_with(tiny("llama").gguf, {"tokenizer.ggml.eos_token_ids": np.array([2, 50])}) as model:
        assert model.generate(PROMPT, logit_bias={50: 100}).tokens == [50]


CHANGES = [
    ({}, {"temperature": 2, "top_k": 2, "top_p": 0.3, "min_p": 0.7, "typical_p": 0.2, "top_n_sigma": 0.3, "seed": 2}),
    ({"xtc_threshold": 0.03}, {"xtc_probability": 1, "mirostat": 2}),
    ({"xtc_probability": 1}, {"xtc_threshold": 0.03}),
    ({"mirostat": 2}, {"mirostat": 1, "mirostat_tau": 2, "mirostat_eta": 0.5}),
    ({}, {"repeat_penalty": 9, "presence_penalty": 9, "frequency_penalty": 9, "dry_multiplier": 9}),
    ({"repeat_penalty": 9}, {"repeat_last_n": 1}),
    ({"presence_penalty": 9, "repeat_last_n": 1}, {"windowed_penalties": True}),
    ({"dry_multiplier": 0.3}, {"dry_base": 99, "dry_allowed_length": 0, "dry_last_n": 2, "dry_breakers": ["a", "b"]}),
]


@pytest.mark.parametrize(("base", "option", "value"), [(b, *item) for b, some in CHANGES for item in some.items()])
def test_each_sampling_option_changes_the_reply(model, base, option, value):
    few = dict.fromkeys([*model.tokenize("a"), *model.tokenize("b")], 5)
    options = PLAIN | base | {"max_tokens": 100, "logit_bias": few if "dry" in option else {}}
    assert model.generate(PROMPT, **options).tokens != model.generate(PROMPT, **options | {option: value}).tokens


def test_the_step_has_a_field_for_each_sampling_option():
    tested = {option for _, some in CHANGES for option in some}
    assert set(SAMPLING.names) & set(Options.__struct_fields__) <= tested


def test_a_models_own_defaults_apply_unless_overridden(model):
    stated = {"temp": 1.5, "top_k": -1, "penalty_repeat": 3.0, "n": 5}
    with loaded_with(tiny("llama").gguf, {f"general.sampling.{key}": x for key, x in stated.items()}) as other:
        expected = model.generate(PROMPT, temperature=1.5, top_k=0, repeat_penalty=3, **PLAIN)
        assert bits(other.generate(PROMPT, temperature=None, **PLAIN)) == bits(expected)
        usual = {"temperature": 0.8, "top_k": 40, "repeat_penalty": 1}
        assert bits(other.generate(PROMPT, **usual, **PLAIN)) == bits(model.generate(PROMPT, **PLAIN))
    with pytest.raises(puna.ModelFileError, match="top_p"):
        loaded_with(tiny("llama").gguf, {"general.sampling.top_p": 7.0})


@pytest.mark.parametrize("option", Options.__struct_fields__)
def test_a_bad_option_is_named(model, option):
    for value in (math.nan, math.inf, [[]], {"a": 1}, b"x", -(10**30) if option != "seed" else 0.5):
        with pytest.raises(puna.RequestError, match=option):
            model.generate(PROMPT, **{option: value})


@pytest.mark.parametrize(
    "options",
    [
        *({"temprature": value} for value in (1, None)),
        *({"logit_bias": bias} for bias in ({512: 1}, {-1: 1}, {5: math.nan}, {5: math.inf})),
        *({"stop": ""}, {"n": 0}, {"top_k": True}, {"seed": object()}, {"top_k": 2**31}),
    ],
)
def test_other_bad_options(model, options):
    with pytest.raises(puna.RequestError):
        model.stream(PROMPT, **options)


@pytest.mark.parametrize("prompt", [[], [512], [-1], [2**70], [1.0], [[1]], None, 5, b"text", ["text"]])
def test_bad_prompts(model, prompt):
    for call in (model.generate, model.logits):
        with pytest.raises(puna.RequestError):
            call(prompt)


def test_any_sequence_mapping_or_numpy_value_will_do(model):
    expected = bits(model.generate([5, 6, 7], logit_bias={9: 2}, **PLAIN))
    for prompt in (range(5, 8), np.arange(5, 8), (np.int32(5), 6, 7)):
        assert bits(model.generate(prompt, logit_bias=MappingProxyType({np.int64(9): 2}), **PLAIN)) == expected


def test_no_tokens_and_no_text(model):
    reply = model.generate(PROMPT, max_tokens=0, n=2)
    assert (reply.tokens, reply.finish_reason, len(reply.choices)) == ([], "length", 2)
    assert bits(model.generate("", **PLAIN)) == bits(model.generate([model.tokenizer.bos], **PLAIN))


@pytest.mark.parametrize("name", GENERATORS)
def test_the_end_of_the_context(name):
    with puna.load(tiny(name).gguf, context=64) as model:
        with pytest.raises(puna.ContextError, match="65 tokens, but the context holds 64"):
            model.generate(ids(65))
        for length in (10, 64):
            reply = model.generate(ids(length), ignore_eos=True, logit_bias={20: 50}, repeat_penalty=1.1)
            assert (reply.finish_reason, len(reply.tokens)) == ("length", 64 if name == "t5" else 65 - length)


# As reasoning models' templates do, it opens a reply with a tag that it leaves out of earlier ones.
FORGETFUL = CHAT_TEMPLATE.replace("assistant\n", "assistant\n<think>\n")


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, FORGETFUL], ids=["plain", "forgetful"])
@pytest.mark.parametrize("name", DECODERS)
def test_later_turns_read_nothing_before_the_previous_reply_again(name, template):
    system = {"role": "system", "content": "The quick brown fox jumps. " * 30}
    with puna.load(long(name).gguf, chat_template=template) as model:
        messages = [system]
        before = 0
        for turn in range(3):
            messages.append({"role": "user", "content": f"Why is the sky blue {turn} times? " * 5})
            reply = model.chat(messages, **PLAIN | {"max_tokens": 150})
            assert reply.usage.cached_tokens >= before
            assert bits(reply) == bits(model.chat(messages, cache=False, **PLAIN | {"max_tokens": 150}))
            before = len(model._runtime.prompts.history(messages).tokens)
            messages.append({"role": "assistant", "content": reply.reasoning[100:] + reply.text})
        other = model.chat([system, {"role": "user", "content": "Something else."}], max_tokens=1)
        assert other.usage.cached_tokens > len(model.tokenize(system["content"]))


@pytest.mark.parametrize("name", DECODERS)
def test_a_template_with_no_generation_prompt_can_be_answered_again(name):
    with puna.load(long(name).gguf, chat_template="{{ messages[0].content }}") as model:
        *_, again = (model.chat("The quick brown fox jumps. " * 30, **PLAIN).usage for _ in range(2))
        assert again.cached_tokens == again.prompt_tokens - 1
