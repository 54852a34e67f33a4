"""One script, run on the real llama-cpp-python and with its import changed."""

import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import relative_error
from support.tiny import long, tiny

from puna import compat, store
from puna.compat import Llama, loading

PEER = os.environ.get("PUNA_TEST_LLAMA_CPP_PYTHON")  # a Python that has that package
pytestmark = [pytest.mark.slow, pytest.mark.real, pytest.mark.skipif(not PEER, reason="needs llama-cpp-python")]


def _run(python, module):
    writer = store.locate("HuggingFaceTB/SmolLM2-135M-Instruct:f32")  # random weights would write broken UTF-8
    command = [python, Path(__file__).with_name("script.py"), module, writer, tiny("bert").gguf]
    command += filter(str.isupper, vars(compat))
    result = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stderr[-2000:]
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def results():
    return _run(sys.executable, "puna.compat"), _run(PEER, "llama_cpp")


def _comparable(value, expected=False):
    """Ids and times differ from run to run, and that class leaves out the bytes of tokens."""
    if isinstance(value, dict):
        varying = {key: type(value[key]) for key in value.keys() & {"id", "created"}}
        return {key: _comparable(x, expected) for key, x in value.items() if key != "bytes"} | varying
    if isinstance(value, list):
        return [_comparable(x, expected) for x in value]
    return pytest.approx(value, abs=5e-3) if expected and isinstance(value, float) else value


def _shape(value):
    if isinstance(value, dict):
        return {key: _shape(x) for key, x in value.items()}
    return (
        sorted({json.dumps(_shape(x), sort_keys=True) for x in value}) if isinstance(value, list) else str(type(value))
    )


@pytest.mark.parametrize(
    "case",
    [
        *("tokens", "detokenized", "facts", "metadata", "signatures", "constants", "overflow", "absent"),
        *("completion", "from ids", "echo", "biased", "logprobs", "grammar", "completion stream"),
        *("chat", "chat logprobs", "chat stream"),
    ],
)
def test_the_results_are_equal(results, case):
    ours, theirs = results
    assert _comparable(ours[case]) == _comparable(theirs[case], expected=True)


@pytest.mark.parametrize("case", ["json", "tool", "function", "tool stream"])
def test_constrained_replies_have_the_same_shape(results, case):
    """Their grammars allow other white space, and puna's prompt lists the tools, so the tokens differ."""
    ours, theirs = results
    assert _shape(ours[case]) == _shape(theirs[case])


def test_constrained_replies_say_the_same(results):
    for result in results:
        parts = [chunk["choices"][0]["delta"]["tool_calls"] for chunk in result["tool stream"]]
        calls = [result[case]["choices"][0]["message"]["tool_calls"] for case in ("tool", "function")]
        texts = [call["function"]["arguments"] for (call,) in calls]
        texts.append("".join(part[0]["function"]["arguments"] for part in parts if part))
        texts.append(result["json"]["choices"][0]["message"]["content"])
        assert list(map(json.loads, texts)) == [{"sure": True}] * 4


@pytest.mark.parametrize("case", ["embedding", "embedding by tokens", "embedding pooled"])
def test_embeddings_agree(results, case):
    (reply, (vector, count)), (expected_reply, (expected_vector, expected_count)) = (each[case] for each in results)
    assert _shape(reply) == _shape(expected_reply)
    assert (reply["usage"], reply["model"], count) == (expected_reply["usage"], expected_reply["model"], expected_count)
    assert relative_error(*(np.array(x["data"][0]["embedding"]) for x in (reply, expected_reply))) < 5e-3
    assert relative_error(np.array(vector), np.array(expected_vector)) < 5e-3


def test_every_keyword_of_the_constructor_is_known_and_its_default_is_accepted(results, caplog):
    keywords = results[1]["keywords"]
    assert keywords.keys() <= {*inspect.signature(Llama).parameters, *loading._HINTS, *loading._DEMANDS}
    assert Llama(long("llama").gguf, **keywords).n_ctx() == keywords["n_ctx"] == Llama(long("llama").gguf).n_ctx()
    assert not caplog.records
