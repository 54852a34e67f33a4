"""Models, projectors and adapters, taken through loading and a few tokens, since native code checks nothing."""

import math
import re
import warnings
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path
from unittest import mock

import msgspec
import numpy as np

import puna
from fuzz.case import SETTINGS, refusable, target
from fuzz.contents import Contents
from fuzz.mutations import mutated_bytes
from puna import store
from puna.gguf import Metadata, Tensor
from puna.models import registry
from puna.nn.weights import TensorBinder
from puna.quant import FORMATS

TEXT = "Why is the sky blue?\n\n  Grüße <|im_end|> 123 🦙\0"
_TOKENS = list(range(5, 75))  # more than a page
_SIZES = [1, 2, 3, 4, 5, 6, 7, 8, 12, 17, 24, 33, 40, 72]
_DESCRIPTIVE = [f"general.{key}" for key in ("type", "file_type", "parameter_count", "license", "sampling.top_k")]
_MOST_NUMBERS = 1 << 19  # in a tensor that is made to fit


def use(model, picture):
    """Everything that it will do, and its numbers."""
    results = []
    for call in (
        lambda: model.logits(_TOKENS),
        lambda: model.logits(_TOKENS[:9], source=_TOKENS),
        lambda: model.embed([_TOKENS, _TOKENS[:1]], normalize=False),
        lambda: model.rerank("the sky", ["blue"]),
        lambda: model.logits("Why?", images=[picture]),
    ):
        with refusable():
            results.append(call())
    for prompt, more in ((_TOKENS, {"logprobs": 2}), (_TOKENS, {"n": 2}), (TEXT, {"images": [picture] * model.sees})):
        with refusable():
            model.generate(prompt, max_tokens=3, seed=0, **more)
    return results


def run(case, path, **settings):
    """NumPy notices sizes that do not agree, where a kernel would read past its array and go on."""
    results = []
    for device in ("reference", "cpu"):
        quiet = warnings.catch_warnings(action="ignore") if device == "reference" else nullcontext()
        with quiet, puna.load(path, **SETTINGS | settings | {"device": device}) as model:
            results.append(use(model, case.seeds / "picture.png"))
    return results


@cache
def _keys_read(path, projector=None):
    """Those that puna looks for, whether or not the files have them."""
    keys = set()
    get = Metadata.__getitem__
    with mock.patch.object(Metadata, "__getitem__", lambda self, key: keys.add(key) or get(self, key)):
        puna.fit(path, projector=projector)
        puna.load_tokenizer(path)
    return sorted(keys)


def _untemplated(path):
    """A chat template would start a process with each load."""
    contents = Contents.read(path)
    contents.metadata.pop("tokenizer.chat_template", None)
    return contents


def _change(case, contents, keys):
    return [
        contents.change_key(case, case.choice(keys)) if case.random() < 0.65 else contents.change_tensor(case)
        for _ in range(case.choice([1, 1, 2]))
    ]


@target
def gguf_bytes(case):
    seed = case.seed_file("models/*")
    contents = _untemplated(seed)
    data = contents.write("model").read_bytes()
    table = data.index(next(iter(contents.tensors)).encode())
    start, within = case.choice([(0, 1000), (0, table), (table, 60 * len(contents.tensors)), (table, None)])
    case.note(seed.name)
    Path("model").write_bytes(data[:start] + mutated_bytes(case, data[start:], within))
    puna.show("model")
    with puna.load("model", **SETTINGS) as model:
        model.generate(TEXT, max_tokens=2, seed=0)


@target
def model(case):
    seed = case.seed_file("models/*")
    contents = _untemplated(seed)
    case.note(seed.name, _change(case, contents, [key for key in _keys_read(seed) if "tokenizer." not in key]))
    contents.write("model")
    if case.random() < 0.1:
        run(case, _untemplated(seed).write("sound"), draft="model")
    run(case, "model")


@target
def drafting_head(case):
    """A copy of the last layer, in families that have such heads and in those that do not."""
    seed = case.seed_file("models/*")
    contents = _untemplated(seed)
    prefix = contents.metadata["general.architecture"]
    depth, width = (contents.metadata[f"{prefix}.{key}"] for key in ("block_count", "embedding_length"))
    contents.copy_tensors(f"blk.{depth - 1}.", f"blk.{depth}.")
    for name, shape in {"eh_proj": (width, 2 * width), "enorm": (width,), "hnorm": (width,)}.items():
        contents.tensors[f"blk.{depth}.nextn.{name}.weight"] = np.full(shape, 0.1, np.float32)
    contents.metadata |= {f"{prefix}.block_count": depth + 1, f"{prefix}.nextn_predict_layers": 1}
    case.note(seed.name, _change(case, contents, _keys_read(seed)) if case.random() < 0.4 else [])
    run(case, contents.write("model"))


@target
def ollama(case):
    """Its files have names of their own, and hold the image encoder and the drafting head too."""
    seed = case.seed_file(case.choice(["models/*", "models/seeing-*"]))
    contents = _untemplated(seed)
    old = contents.metadata["general.architecture"]
    registry.import_families()
    known = sorted(registry._translators)
    new = case.choice([name for name in known if name[:4] == old[:4]] or known)
    if (path := case.seeds / "projectors" / seed.name).exists():
        inner = Contents.read(path)
        contents = Contents(inner.metadata | contents.metadata, inner.tensors | contents.tensors)
    elif case.random() < 0.5:
        contents.copy_tensors("blk.1.", "mtp.layers.0.")
    renamed = {re.sub(rf"^({old}|clip)\.", f"{new}.", key): value for key, value in contents.metadata.items()}
    contents.metadata = renamed | {"general.architecture": new}
    case.note(seed.name, new, _change(case, contents, list(renamed)))
    with puna.load(contents.write("model"), **SETTINGS) as loaded:
        use(loaded, case.seeds / "picture.png")


@target
def workshop(case):
    """These tools take a file without tracing it, so nothing has checked its settings or shapes."""
    seed = case.seed_file("models/*")
    contents = _untemplated(seed)
    case.note(seed.name, _change(case, contents, [*_keys_read(seed), *contents.metadata, *_DESCRIPTIVE]))
    contents.write("model")
    for call in (
        lambda: puna.quantize("model", None, case.choice(["Q4_K_M", "IQ3_M", "Q2_K", "MXFP4_MOE"]), dry_run=True),
        lambda: puna.quantize("model", "out", case.choice(["Q8_0", "F16"]), requantize=True, threads=1),
        lambda: puna.merge(puna.split("model", "shard", max_tensors=30)[-1], "out"),
        lambda: msgspec.json.encode(store.show(store.create_from_modelfile("made", "FROM ./model", Path())).plain()),
    ):
        with refusable():
            call()


@target
def vocabulary(case):
    seed = case.seed_file("models/*")
    contents = _untemplated(seed)
    keys = [key for key in _keys_read(seed) if "tokenizer." in key]
    keys += [key for key, value in contents.metadata.items() if key in keys and not np.isscalar(value)] * 5
    changes = [contents.change_key(case, key) for key in case.choices(keys, k=case.choice([1, 1, 2]))]
    if case.random() < 0.2:
        contents.metadata["tokenizer.ggml.model"] = kind = case.choice(
            ["llama", "gpt2", "bert", "t5", "rwkv", "gemma4"]
        )
        changes.append(kind)
    case.note(seed.name, changes)
    tokenizer = puna.load_tokenizer(contents.write("model"))
    for special in (False, True):
        ids = tokenizer.tokenize(TEXT, add_special=special, parse_special=special)
        assert all(0 <= token < tokenizer.size for token in ids), "a token is outside the vocabulary"
        tokenizer.detokenize([*ids, *range(tokenizer.size)], special=special)
    with puna.load("model", **SETTINGS) as loaded:
        for call in (lambda: loaded.embed([TEXT, ""]), lambda: loaded.rerank(TEXT, ["", TEXT])):
            with refusable():
                call()
        for options in ({"dry_multiplier": 1, "stop": "a", "logprobs": 2}, {"regex": r"[a-zé ]{9}"}, {"suffix": "a"}):
            with refusable():
                loaded.generate(case.choice([TEXT, ""]), max_tokens=4, seed=0, **options)


@target
def projector(case):
    seed = case.seed_file("projectors/*")
    base = case.seeds / "models" / seed.name
    contents = Contents.read(seed)
    case.note(seed.name, _change(case, contents, [key for key in _keys_read(base, seed) if key.startswith("clip.")]))
    run(case, _untemplated(base).write("model"), projector=contents.write("projector"))


@target
def adapter(case):
    seed = case.seed_file(case.choice(["adapters/*.lora", "adapters/*.vector"]))
    contents = Contents.read(seed)
    base = _untemplated(case.seeds / "models" / seed.stem).write("model")
    case.note(seed.name, _change(case, contents, list(contents.metadata)))
    contents.write("adapter")
    with refusable():
        puna.fuse(base, "adapter", "fused.gguf")
    run(case, base, adapters="adapter")


@target
def sizes(case):
    """Odd sizes, with tensors made to fit them. No check refuses these, so the kernels must be right."""
    seed = case.seed_file("models/*")
    files = {"model": _untemplated(seed)}
    if (path := case.seeds / "projectors" / seed.name).exists():
        files["projector"] = Contents.read(path)
    contents = [*files.values()][-1]
    counts = [key for key, value in contents.metadata.items() if type(value) is int]
    keys = [key for key in counts if not key.startswith(("general.", "tokenizer.")) and "block_count" not in key]
    changes = {key: case.choice(_SIZES) for key in case.choices(keys, k=case.choice([1, 2, 3]))}
    case.note(seed.name, changes)
    contents.metadata |= changes
    settings = {"projector": "projector"} if "projector" in files else {}
    _make_to_fit(files, settings)
    for expected, actual in zip(*run(case, "model", **settings), strict=True):
        if np.isfinite(expected).all():
            assert abs(actual - expected).max() <= 0.02 * abs(expected).mean(), "the kernels differ from NumPy"


def _make_to_fit(files, settings):
    owners = {name: each for each in files.values() for name in each.tensors}
    take = TensorBinder.take

    def take_resized(source, name, shape):
        if name in owners and 0 < math.prod(shape) <= _MOST_NUMBERS:
            values = owners[name].tensors[name] = np.resize(owners[name].tensors[name], shape)
            source.tensors = {**source.tensors, name: Tensor(name, shape, FORMATS["F32"], values.ravel().view("u1"))}
        return take(source, name, shape)

    for name, contents in files.items():
        contents.write(f"unfit-{name}")
    with mock.patch.object(TensorBinder, "take", take_resized), suppress(puna.PunaError):
        puna.fit("unfit-model", **{name: f"unfit-{name}" for name in settings})
    for name, contents in files.items():
        contents.write(name)
