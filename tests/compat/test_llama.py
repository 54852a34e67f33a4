"""What puna.compat decides for itself: what it refuses, its seeds, its lifetime and its downloads."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from support.adapters import adapted
from support.sentences import LIMIT, LONG, sentence_folder
from support.serving import eventually
from support.tiny import long

import puna
from puna.compat import Llama, LlamaGrammar

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def path():
    return long("llama").gguf


@pytest.fixture(scope="module")
def llm(path):
    return Llama(path, n_ctx=0, n_threads=1)


def _text(reply):
    return reply["choices"][0]["text"]


def test_hints_go_on_and_demands_are_refused(path, caplog):
    llm = Llama(path, n_ctx=10**6, n_gpu_layers=-1, use_mlock=True, rope_freq_scale=1.0, type_k=8, temperature=0)
    assert llm.n_ctx() == puna.fit(path).context and _text(llm("The sky", temperature=0))
    assert "temperature" in caplog.text and "n_ctx" in caplog.text and "use_mlock" not in caplog.text
    for keywords in ({"rope_freq_scale": 0.5}, {"kv_overrides": {"a": 1}}, {"chat_format": "x"}, {"chat_handler": len}):
        with pytest.raises(puna.UnsupportedError, match=next(iter(keywords))):
            Llama(path, **keywords)
    for keywords in ({"tfs_z": 0.5}, {"logits_processor": [len]}, {"stopping_criteria": [len]}):
        with pytest.raises(puna.UnsupportedError, match=next(iter(keywords))):
            llm("a", **keywords)


def test_bad_arguments_end_only_their_call(llm):
    for arguments in ({"prompt": ["a", "b"]}, {"prompt": object()}, {"prompt": "a", "grammar": "root ::= 'a'"}):
        with pytest.raises(puna.RequestError):
            llm(**arguments)
    with pytest.raises(puna.RequestError, match="temperature"):
        list(llm.create_chat_completion(HELLO, temperature=-1, stream=True))
    with pytest.raises(AttributeError, match="keeps no position"):
        llm.eval([1])
    assert _text(llm(np.array([5, 6]), temperature=np.float32(0))) == _text(llm([5, 6], temperature=0))


def test_a_ban_holds(llm):
    first = llm("The sky", temperature=0, max_tokens=1)
    banned = [token for token in range(llm.n_vocab()) if llm.detokenize([token]) == _text(first).encode()]
    assert _text(llm("The sky", temperature=0, max_tokens=1, logit_bias=dict.fromkeys(banned, -math.inf))) != _text(
        first
    )


def test_the_constructors_seed_fixes_a_run_of_different_replies(path):
    first, second = ([_text(llm("a", temperature=2)) for _ in range(2)] for llm in [Llama(path, seed=7) for _ in "ab"])
    assert first == second and first[0] != first[1]


def test_a_chat_format_replaces_the_template(path, llm):
    named = Llama(path, chat_format="llama-3").create_chat_completion(HELLO, max_tokens=1)
    with puna.load(path, chat_template="llama3") as model:
        assert named["usage"]["prompt_tokens"] == len(model.chat_tokens(HELLO))
    assert named["usage"] != llm.create_chat_completion(HELLO, max_tokens=1)["usage"]


def test_an_adapter_and_a_projector_reach_the_model(path):
    adapter = adapted(long("llama")).gguf
    with puna.load(path, adapters=[puna.Adapter(adapter, 0.5)]) as model, puna.load(path) as plain:
        expected, other = (each.generate("The sky", temperature=0, max_tokens=16).text for each in (model, plain))
    assert _text(Llama(path, lora_path=str(adapter), lora_scale=0.5)("The sky", temperature=0)) == expected != other
    with pytest.raises(puna.PunaError, match="absent-mmproj"):
        Llama(path, chat_handler=SimpleNamespace(clip_model_path="absent-mmproj.gguf"))


def test_grammars_come_from_files_and_schemas(llm, tmp_path):
    (tmp_path / "yes.gbnf").write_bytes(b'\xef\xbb\xbfroot ::= "yes"\r\n')
    assert _text(llm("a", grammar=LlamaGrammar.from_file(tmp_path / "yes.gbnf"))) == "yes"
    assert _text(llm("a", grammar=LlamaGrammar.from_json_schema('{"const": 12}'))).strip() == "12"


def test_it_works_from_threads_and_inside_an_event_loop(llm):
    async def in_a_loop():
        return _text(llm("The sky", temperature=0))

    with ThreadPoolExecutor(4) as pool:
        texts = set(pool.map(lambda _: _text(llm("The sky", temperature=0)), range(4)))
    assert texts == {asyncio.run(in_a_loop())}


def test_leaving_a_stream_stops_the_model(path):
    llm = Llama(path, n_threads=1)
    tickets = []
    engine = llm._model._runtime.engine
    submit = engine.submit
    engine.submit = lambda *arguments: tickets.append(submit(*arguments)) or tickets[-1]
    for _ in llm("a", stream=True, max_tokens=0, logit_bias={llm.tokenize("a")[-1]: 100}):
        break
    eventually(lambda: tickets[0].cancelled)
    llm.close()
    with pytest.raises(puna.PunaError, match="closed"):
        llm("a")


def test_vocab_only_loads_no_weights(path, llm):
    vocabulary = Llama(path, vocab_only=True)
    assert vocabulary.tokenize(b"The sky") == llm.tokenize("The sky")
    with pytest.raises(puna.RequestError, match="vocab_only"):
        vocabulary("a")


def test_an_embedding_model_keeps_its_limit_and_says_what_it_cut(tmp_path, caplog):
    folder = sentence_folder(tmp_path, "bert")
    llm = Llama(folder, embedding=True)
    assert llm.create_embedding([LONG, LONG])["usage"]["prompt_tokens"] == 2 * LIMIT
    assert f"2 of the texts were cut to {LIMIT} tokens" in caplog.text
    with pytest.raises(ValueError, match=str(LIMIT)):
        llm.embed(LONG, truncate=False)
    assert [Llama(folder, n_ctx=n_ctx).n_ctx() for n_ctx in (128, 2048)] == [128, LIMIT]
