"""Whatever a file's settings and shapes, the result is a PunaError or a model that runs."""

import resource
from contextlib import suppress

import numpy as np
import pytest
from support.edits import loaded_with
from support.tiny import FAMILIES, STATES, tiny

import puna
from puna.gguf import Metadata, read
from puna.models.trace import trace
from puna.nn.weights import TensorBinder

pytestmark = pytest.mark.filterwarnings("error")

RUN = list(STATES)[::3]  # loading a model for every edit is slow, so the others are only traced
INTEGERS = [0, 1, -1, 2**24, 2**63, np.array([4, 8, 4, 8]), np.array([], int), 1.5, "4", None]
REALS = [0.0, -1.0, 1e-45, 1e-15, 1e15, 1e300, np.nan, "4", None]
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


def use(path, **edits):
    with suppress(puna.PunaError), loaded_with(path, **edits) as model:
        for call in (
            lambda: model.generate(range(5, 75), max_tokens=2, logprobs=2),
            lambda: model.generate(range(5, 69), max_tokens=2),
            lambda: model.embed(["the sky", "blue"]),
            lambda: model.rerank("the sky", ["blue"]),
        ):
            with suppress(puna.PunaError):
                call()


def other_numbers(metadata):
    optional = {f"{metadata['general.architecture']}.{key}": value for key, value in OPTIONAL.items()}
    for key, value in {**optional, **metadata}.items():
        if isinstance(value, bool):
            others = [True, False, 1]
        elif isinstance(value, int):
            others = [*INTEGERS, *sorted({value * 2, value // 2} - {0, 1})]
        else:
            others = {float: REALS, np.ndarray: INTEGERS}.get(type(value), [])
        for other in others:
            print(key, other)
            yield {key: other}


@pytest.mark.parametrize("name", [*RUN, "llama-yarn-tuned"])
def test_any_value_of_any_number(name):
    path = tiny(name).gguf
    for edit in other_numbers(read(path).metadata):
        use(path, metadata=edit)


@pytest.mark.parametrize("name", [*(name for name in FAMILIES if name not in RUN), "gemma4-experts"])
def test_any_value_of_any_number_is_traced_or_refused(name):
    """The other families are made of the same blocks, so it is enough that their own code holds up."""
    file = read(tiny(name).gguf)
    for edit in other_numbers(file.metadata):
        if not next(iter(edit)).startswith(("general.", "tokenizer.")):
            metadata = {key: value for key, value in {**file.metadata, **edit}.items() if value is not None}
            with suppress(puna.PunaError):
                trace(Metadata(metadata), TensorBinder(file.tensors))


@pytest.mark.parametrize("name", RUN)
def test_any_tensor_missing_misshapen_or_not_finite(name):
    path = tiny(name).gguf
    for key, tensor in read(path).tensors.items():
        *rows, width = tensor.shape
        for shape in ((*rows, width + 1), (2, *rows, width)):
            with pytest.raises(puna.ModelFileError, match=f"{key} has the shape"):
                loaded_with(path, tensors={key: np.ones(shape)})
        print(key)
        for other in (None, np.ones(tensor.shape[::-1]), np.full(tensor.shape, np.nan)):
            use(path, tensors={key: other})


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
