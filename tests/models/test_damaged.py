"""Whatever a file's settings and shapes, the result is a PunaError or a model that gives finite numbers."""

import re
import resource

import numpy as np
import pytest
from support.edits import loaded_with
from support.sweeps import sweep
from support.tiny import FAMILIES, STATES, tiny

import puna
from puna.gguf import Metadata, read
from puna.models.trace import trace
from puna.nn.weights import TensorBinder

pytestmark = pytest.mark.filterwarnings("error")

TRACED = [name for name in FAMILIES if name not in STATES]
INTEGERS = [0, 1, -1, 2**24, 2**63, np.array([4, 8, 4, 8]), np.array([], int), None]
NOT_INTEGERS = [1.5, "4"]
REALS = [0.0, -1.0, 1e-45, 1e-15, 1e15, 1e300, None]
NOT_REALS = [np.nan, "4"]
# Without these, a file is a sound model of another variant, such as T5 before version 1.1.
OPTIONAL_TENSORS = r"bias$|^output\.|^(enc|dec)\..*ffn_gate|ffn_gate_inp_shexp|ssm_norm|^token_types"
# These lead only into the KV cache, which stores finite numbers, or into the choice of experts.
HIDING_NAN = r"attn_(k|v|kv_a\w*|k_norm)\.|^enc\.|exp_probs_b"
OPTIONAL = {
    "attention.key_length": 1,
    "attention.causal": True,
    "pooling_type": 1,
    "nextn_predict_layers": 1,
    "rope.dimension_count": 1,
    "rope.scaling.factor": 1.0,
    "rope.scaling.attn_factor": 1.0,
}


@pytest.fixture(autouse=True)
def little_memory():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    yield
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 1.5 * before


def outcome(path, **edits):
    """The numbers from each call that the model answers, or the error with which it or every call is refused."""
    try:
        model = loaded_with(path, **edits)
    except puna.PunaError as error:
        return error

    def logprobs(prompt, **options):
        reply = model.generate(prompt, max_tokens=2, temperature=0, ignore_eos=True, **options)
        return [*reply.tokens, *(entry.logprob for entry in reply.logprobs or ())]

    calls = [
        lambda: logprobs(range(5, 75), logprobs=2),
        lambda: logprobs(range(5, 69)),
        lambda: model.embed(["the sky", "blue"]).tolist(),
        lambda: model.rerank("the sky", ["blue"]).tolist(),
    ]
    results = {}
    errors = []
    with model:
        for number, call in enumerate(calls):
            try:
                results[number] = call()
            except puna.PunaError as error:
                errors.append(error)
    assert all(np.isfinite(numbers).all() for numbers in results.values())
    errors.sort(key=lambda error: "this needs a model that" in str(error))  # which a sound model says too
    return results or errors[0]


def refused(result):
    return isinstance(result, puna.PunaError)


def other_numbers(metadata):
    """Each key, another value for it, and whether that value is meaningless for any setting of its type."""
    optional = {f"{metadata['general.architecture']}.{key}": value for key, value in OPTIONAL.items()}
    for key, value in {**optional, **metadata}.items():
        if isinstance(value, bool):
            possible = [True, False]
            meaningless = [1]
        elif isinstance(value, int | np.ndarray):
            nearby = sorted({value * 2, value // 2} - {0, 1}) if isinstance(value, int) else []
            possible = [*INTEGERS, *nearby]
            meaningless = NOT_INTEGERS
        elif isinstance(value, float):
            possible = REALS
            meaningless = NOT_REALS
        else:
            continue
        for others in (possible, meaningless):
            for other in others:
                print(key, other)
                yield key, other, others is meaningless


def is_harmless(file, key, other):
    stated = file.metadata.get(key)
    is_context = key == f"{file.metadata['general.architecture']}.context_length"
    longer = is_context and "position_embd.weight" not in file.tensors and np.array_equal(other, 2 * stated)
    return longer or (type(other) is type(stated) and np.array_equal(other, stated))


def is_fatal(metadata, key, other):
    """The tensors contradict any other width, and any other number of layers."""
    name = key.removeprefix(metadata["general.architecture"])
    return name in (".embedding_length", ".block_count") and not np.array_equal(other, metadata[key])


@pytest.mark.parametrize("name", sweep([*STATES, "llama-yarn-tuned"], quick=["bert-reranker"]))
def test_any_value_of_any_number(name):
    path = tiny(name).gguf
    file = read(path)
    metadata = file.metadata
    sound = outcome(path)
    assert not refused(sound)
    for key, other, meaningless in other_numbers(metadata):
        result = outcome(path, metadata={key: other})
        if is_harmless(file, key, other) or (meaningless and not refused(result)):  # then nothing may read it
            assert result == sound
        elif meaningless or is_fatal(metadata, key, other):
            assert isinstance(result, puna.ModelFileError | puna.UnsupportedError)
            assert not meaningless or key in str(result)


def tracing_error(file, edit):
    metadata = {key: value for key, value in {**file.metadata, **edit}.items() if value is not None}
    try:
        trace(Metadata(metadata), TensorBinder(file.tensors))
    except puna.PunaError as error:
        return error
    return None


@pytest.mark.parametrize("name", sweep([*TRACED, "gemma4-experts"], quick=["qwen3", "mamba2"]))
def test_any_value_of_any_number_is_traced_or_refused(name):
    """The other families are made of the same blocks, so it is enough that their own code holds up."""
    file = read(tiny(name).gguf)
    assert not tracing_error(file, {})
    for key, other, meaningless in other_numbers(file.metadata):
        if key.startswith(("general.", "tokenizer.")):
            continue
        error = tracing_error(file, {key: other})
        if is_harmless(file, key, other):
            assert not error
        elif is_fatal(file.metadata, key, other):
            assert error
        if meaningless and (error or tracing_error(file, {key: "4"})):  # or else nothing reads it
            assert key in str(error)


@pytest.mark.parametrize("name", sweep(STATES, quick=["llama", "bert-reranker"]))
def test_any_tensor_missing_misshapen_or_not_finite(name):
    path = tiny(name).gguf
    sound = outcome(path)
    assert not refused(sound)
    for key, tensor in read(path).tensors.items():
        print(key)
        *rows, width = tensor.shape
        for shape in ((*rows, width + 1), (2, *rows, width)):
            with pytest.raises(puna.ModelFileError, match=f"{key} has the shape"):
                loaded_with(path, tensors={key: np.ones(shape)})

        turned = outcome(path, tensors={key: np.ones(tensor.shape[::-1])})
        lengths = [length for length in tensor.shape if length > 1]
        assert refused(turned) == (lengths != lengths[::-1])

        missing = outcome(path, tensors={key: None})
        assert refused(missing) or re.search(OPTIONAL_TENSORS, key)

        not_finite = outcome(path, tensors={key: np.full(tensor.shape, np.nan)})
        if refused(not_finite):
            assert "damaged" in str(not_finite)
        else:
            assert re.search(HIDING_NAN, key) and not_finite != sound


def test_a_tensor_that_nothing_reads_is_refused():
    with pytest.raises(puna.UnsupportedError, match="surplus"):
        loaded_with(tiny("llama").gguf, tensors={"blk.0.surplus.weight": np.ones(4)})


def test_an_unknown_architecture_is_named():
    with pytest.raises(puna.UnsupportedError, match=r"'alpaca'.*llama"):
        loaded_with(tiny("llama").gguf, {"general.architecture": "alpaca"})


def test_a_layer_cannot_have_more_heads_than_the_position_bias():
    wider = {f"enc.blk.1.attn_{name}.weight": np.ones((64, 256) if name == "o" else (256, 64)) for name in "qkvo"}
    with pytest.raises(puna.ModelFileError, match="position bias"):
        loaded_with(tiny("t5encoder").gguf, {"t5encoder.attention.head_count": np.array([4, 8])}, wider)


def test_a_reranker_need_not_say_that_it_is_not_causal():
    path = tiny("bert-reranker").gguf
    with puna.load(path) as stated, loaded_with(path, {"bert.attention.causal": None}) as unstated:
        assert stated.rerank("the sky", ["blue"]) == unstated.rerank("the sky", ["blue"])
