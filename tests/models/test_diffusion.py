"""Diffusion models, against transformers' layers and the loops that their makers describe."""

import asyncio
import json
import shutil
from functools import cache

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from support import relative_error
from support.edits import loaded_with
from support.stepping import bits, ids
from support.tiny import tiny
from support.variants import LLAMA, diffusion
from support.variants.diffusion import MASK

import puna
from puna.gguf import read
from puna.store import resolve

PROMPT = ids(9)
ENDLESS = {"ignore_eos": True, "logprobs": 2, "seed": 1}
_KIN = {"dream": "Qwen2ForCausalLM", "llada": "LlamaForCausalLM", "llada-moe": "Qwen3MoeForCausalLM"}


@cache
def loaded(name):
    return puna.load(tiny(name).gguf)


@pytest.mark.parametrize("name", diffusion.VARIANTS)
def test_logits_are_those_of_a_like_class_run_without_a_causal_mask(name, tmp_path):
    model = tiny(name)
    kin = getattr(transformers, _KIN[name])
    tensors = safetensors.torch.load_file(model.folder / "model.safetensors")
    if name == "llada":
        ends = {"wte": "model.embed_tokens", "ln_f": "model.norm", "ff_out": "lm_head"}
        layer = zip(diffusion.LLADA_LAYER, diffusion.LLAMA_LAYER)
        names = ends | {f"blocks.{i}.{own}": f"model.layers.{i}.{usual}" for own, usual in layer for i in range(2)}
        tensors = {f"{usual}.weight": tensors[f"model.transformer.{own}.weight"] for own, usual in names.items()}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": False}
    config = kin.config_class(**LLAMA.config, **experts, vocab_size=512, rope_theta=500.0)
    config.save_pretrained(tmp_path)
    with torch.no_grad():
        theirs = kin.from_pretrained(tmp_path, attn_implementation="eager")
        expected = theirs(torch.tensor([model.tokens]), attention_mask=torch.zeros(1, 1, 40, 40)).logits[0]
    assert relative_error(loaded(name).logits(model.tokens), expected.numpy()) < 1e-3


def test_dream_converts_from_the_tokenizer_files_that_it_is_published_with(tmp_path):
    folder = shutil.copytree(tiny("dream").folder, tmp_path / "dream")
    whole, options = (json.loads((folder / f"{name}.json").read_bytes()) for name in ("tokenizer", "tokenizer_config"))
    (folder / "tokenizer.json").unlink()
    (folder / "tokenization_dream.py").touch()
    (folder / "vocab.json").write_text(json.dumps(whole["model"]["vocab"]))
    (folder / "merges.txt").write_text(
        "\n".join(["#version: 0.2", *map(" ".join, whole["model"]["merges"]), ""]), "utf-8"
    )
    options["added_tokens_decoder"] = {token.pop("id"): token for token in whole["added_tokens"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    text = "<|im_start|>Grüße, it's 0123 in the  mountains!\n\n<|im_end|>"
    expected = transformers.Qwen2Tokenizer.from_pretrained(folder).encode(text)
    assert puna.load_tokenizer(folder).tokenize(text, parse_special=True) == expected
    assert read(resolve(folder).path).metadata["tokenizer.ggml.pre"] == "qwen2"


def filled(model, blocks, shift=0):
    """A greedy reply. Each block is its length and the number of tokens that each of its steps fills."""
    text = np.array(PROMPT + [MASK] * sum(length for length, _ in blocks))
    end = len(PROMPT)
    for length, counts in blocks:
        end += length
        for count in counts:
            logprobs = torch.tensor(np.roll(model.logits(text), shift, axis=0)).log_softmax(-1).numpy()
            logprobs[:, [MASK, *model.tokenizer.end_tokens]] = -np.inf
            places = np.flatnonzero(text[:end] == MASK)
            surest = places[np.argsort(-logprobs[places].max(1))[:count]]
            text[surest] = logprobs[surest].argmax(1)
    return text[len(PROMPT) :].tolist()


@pytest.mark.parametrize(
    ("name", "options", "blocks"),
    [
        ("llada", {"max_tokens": 40}, [(32, [1] * 32), (8, [1] * 8)]),
        ("llada-moe", {"max_tokens": 16, "steps": 6, "block_length": 8}, [(8, [3, 3, 2])] * 2),
        ("llada", {"max_tokens": 10, "steps": 1, "block_length": 4}, [(4, [4]), (4, [4]), (2, [2])]),
        ("dream", {"max_tokens": 40, "steps": 4}, [(40, [9, 10, 10, 11])]),
        ("dream", {"max_tokens": 6, "steps": 2**31 - 1}, [(6, [1, 1, 1, 1, 2])]),
    ],
)
def test_each_step_fills_the_surest_places_of_its_block(name, options, blocks):
    reply = loaded(name).generate(PROMPT, temperature=0, ignore_eos=True, **options)
    assert reply.tokens == filled(loaded(name), blocks, shift=name == "dream")
    assert (reply.finish_reason, reply.usage) == ("length", puna.Usage(len(PROMPT), options["max_tokens"]))


@pytest.mark.parametrize("name", diffusion.VARIANTS)
def test_alone_is_as_batched(name):
    prompts = [ids(length, seed=length) for length in (1, 20, 140, 200, 220)]
    options = ENDLESS | {"steps": 6, "n": 2}

    async def together(model):
        return await asyncio.gather(*(model.agenerate(prompt, max_tokens=24, **options) for prompt in prompts))

    with puna.load(tiny(name).gguf, threads=1) as one, puna.load(tiny(name).gguf, threads=2) as two:
        alone = [one.generate(prompt, max_tokens=24, **options) for prompt in prompts]
        assert list(map(bits, asyncio.run(together(two)))) == list(map(bits, alone))
        assert alone[0].choices[0].tokens != alone[0].choices[1].tokens
        assert one.generate(prompts[0], max_tokens=24, **options | {"seed": 2}).tokens != alone[0].tokens


def test_text_streams_as_it_becomes_final_and_ends_at_a_stop():
    model = loaded("llada")
    options = ENDLESS | {"max_tokens": 32, "block_length": 4}
    pieces = list(model.stream(PROMPT, **options))
    whole = model.generate(PROMPT, **options)
    assert len(pieces) >= 8 and "".join(piece.text for piece in pieces) == whole.text
    stop = next(text for token in whole.tokens[8:] if (text := model.detokenize([token])).isalpha())
    stopped = model.generate(PROMPT, stop=stop, **options)
    assert (stopped.text, stopped.finish_reason) == (whole.text.partition(stop)[0], "stop")


def test_a_reply_ends_at_an_end_token_or_where_there_is_no_room():
    model = loaded("dream")
    ended = model.chat("Hello", logit_bias={model.tokenizer.eos: 100}, steps=2)
    assert (ended.text, ended.tokens, ended.finish_reason) == ("", [model.tokenizer.eos], "stop")
    for prompt, limit, length in [(ids(250), None, 6), (ids(256), None, 0), (PROMPT, 0, 0)]:
        reply = model.generate(prompt, max_tokens=limit, ignore_eos=True)
        assert (len(reply.tokens), reply.finish_reason) == (length, "length")
    assert len(model.generate(PROMPT, max_context=12, ignore_eos=True).tokens) == 3


def test_a_request_that_can_pick_nothing_fails_alone():
    with pytest.raises(puna.RequestError, match="no token can be picked"):
        loaded("llada").generate(PROMPT, n=2, logit_bias=dict.fromkeys(range(MASK), -np.inf))
    assert loaded("llada").generate(PROMPT, max_tokens=2, **ENDLESS).tokens


@pytest.mark.parametrize(
    "option",
    [
        *({name: 2} for name in ("repeat_penalty", "presence_penalty", "frequency_penalty", "dry_multiplier")),
        {"mirostat": 2},
        {"regex": "a+"},
        {"schema": {"type": "object"}},
        {"grammar": 'root ::= "a"'},
        {"tools": [ids]},
        {"reasoning_budget": 0},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_needs_the_earlier_tokens_is_refused(option):
    with pytest.raises(puna.RequestError, match=f"option {next(iter(option))} .* diffusion"):
        loaded("llada").chat("Hello", **option)


def test_other_features_that_cannot_apply_are_refused(tmp_path):
    path = tiny("llada").gguf
    plain = tiny("llama").gguf
    for name, call in {
        "suffix": lambda: loaded("llada").generate("a", suffix="b"),
        "score": lambda: loaded("llada").score(PROMPT),
        "save_state": lambda: loaded("llada").save_state(tmp_path / "state", "the sky"),
        "load_state": lambda: loaded("llada").load_state(shutil.copy(path, tmp_path)),
        "kv_type": lambda: puna.load(path, kv_type="q8_0"),
        "draft": lambda: puna.load(path, draft=plain),
        "steps": lambda: loaded("llama").generate("a", steps=4),
        "block_length": lambda: loaded("llama").chat("a", block_length=4),
        "mask_token_id": lambda: loaded_with(path, {"tokenizer.ggml.mask_token_id": None}),
    }.items():
        with pytest.raises(puna.PunaError, match=name):
            call()
