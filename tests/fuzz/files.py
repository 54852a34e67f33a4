"""The other files that puna reads: saved state, measures, checkpoints, pictures and the store's own."""

import hashlib
import io
import json
import shutil
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
import safetensors.numpy
from PIL import Image

import puna
from fuzz.case import SETTINGS, refusable, target
from fuzz.contents import Contents, other_shape
from fuzz.models import TEXT
from fuzz.mutations import as_json, mutated, mutated_bytes, mutated_text, with_some
from fuzz.texts import MODELFILE
from puna import store
from puna.files import home
from puna.state.saved import _checksum

_MODES = {
    "PNG": ["RGBA", "P", "LA", "1", "I;16"],
    "JPEG": ["RGB", "CMYK"],
    "GIF": ["P"],
    "WEBP": ["RGB"],
    "BMP": ["RGB"],
}


@lru_cache(3)
def loaded(path, **settings):
    """Several must fit in the address space together."""
    return puna.load(path, **SETTINGS | ({} if "projector" in settings else {"memory": 1 << 28}), **settings)


@target
def state(case):
    seed = case.seed_file("states/*")
    model = loaded(case.seeds / "models" / seed.name)
    tokens = list(range(5, 90))
    with safetensors.safe_open(seed, "numpy") as file:
        header = file.metadata()
        arrays = safetensors.numpy.load_file(seed)
    name = case.choice([*sorted(arrays), "tokens", "source", "attended"])
    usual = model.logits([7, 8], **_source(seed))
    old = arrays.pop(name, np.zeros(3, np.uint8))
    others = [np.resize(old, other_shape(case, old.shape)), np.resize(old, case.randrange(200)), old[:0], old.sum()]
    others += [old.astype(case.choice("?bef")), np.full_like(old, case.choice([0, 255])), ~old, old << 60]
    arrays |= {name: np.array(case.choice(others))} if case.random() < 0.9 else {}
    case.note(seed.name, name, arrays.get(name))
    data = safetensors.numpy.save(arrays, header | {"sha256": _checksum(arrays)})
    Path("state").write_bytes(mutated_safetensors(case, data) if case.random() < 0.3 else data)
    model.load_state("state")
    for length in (64, 75, 85):
        model.generate(tokens[:length], max_tokens=2, seed=0)
    assert np.array_equal(model.logits([7, 8], **_source(seed)), usual), "another text's result has changed"


def _source(seed):
    return {"source": [9, 10]} if seed.name == "t5" else {}


def mutated_safetensors(case, data):
    end = 8 + int.from_bytes(data[:8], "little")
    if case.random() < 0.3:
        return mutated_bytes(case, data, end)
    table = json.loads(data[8:end])
    name = case.choice(sorted(table))
    entry = table.pop(name)
    if "shape" in entry and case.random() < 0.7:  # what the library lets through
        shape = entry["shape"]
        halves = {"dtype": case.choice(["F16", "BF16", "I16"]), "shape": [*shape, 2]}
        bytes_ = {
            "dtype": case.choice(["U8", "BOOL", "F8_E4M3", "F8_E5M2"]),
            "shape": [*shape[:-1], 4 * sum(shape[-1:])],
        }
        entry |= case.choice([{"shape": shape[::-1]}, {"shape": [1, *shape]}, {"dtype": "I32"}, halves, bytes_, {}])
        entry |= {"shape": [int(np.prod(entry["shape"]))]} if case.random() < 0.3 else {}
        name = mutated_text(case, name) if case.random() < 0.3 else name
    else:
        entry = mutated(case, entry)
    case.note(name, entry)
    text = as_json(table | {name: entry}).encode()
    return len(text).to_bytes(8, "little") + text + data[end:]


@target
def imatrix(case):
    seed = case.seed_file("imatrices/*")
    if seed.name == "gguf":
        contents = Contents.read(seed)
        key = case.choice(list(contents.metadata))
        case.note(contents.change_key(case, key) if case.random() < 0.3 else contents.change_tensor(case))
        contents.write("imatrix")
    else:
        Path("imatrix").write_bytes(mutated_bytes(case, seed.read_bytes(), case.choice([40, None])))
    puna.quantize(case.seeds / "chat.gguf", "out.gguf", case.choice(["Q4_1", "IQ4_NL"]), imatrix="imatrix", threads=1)


@target
def logits(case):
    data = case.seed_file("logits/*").read_bytes()
    Path("logits").write_bytes(mutated_bytes(case, data, case.choice([30, 140, None])))
    puna.perplexity(loaded(case.seeds / "chat.gguf"), base=Path("logits"))


@cache
def _settings_in(seeds, name):
    """The keys that any folder has in this file."""
    files = [json.loads(path.read_text()) for path in sorted(seeds.glob(f"*/*/{name}"))]
    return {key: value for file in files if isinstance(file, dict) for key, value in file.items()}


def _mutate_folder(case, seed):
    shutil.copytree(seed, "folder")
    paths = sorted(path for path in Path("folder").rglob("*.*") if path.suffix != ".md")
    path = case.choice(paths + [path for path in paths if path.name in ("config.json", "adapter_config.json")] * 4)
    case.note(seed.name, path.name)
    if case.random() < 0.03:
        path.unlink()
    elif path.suffix == ".json":
        old = json.loads(path.read_text())
        new = with_some(case, {}, _settings_in(case.seeds, path.name)) if case.random() < 0.3 else {}
        new = old | mutated(case, new) if new and isinstance(old, dict) else mutated(case, old)
        case.note(seed.name, path.name, _difference(old, new))
        path.write_text(as_json(new))
    else:
        path.write_bytes(
            (mutated_safetensors if path.suffix == ".safetensors" else mutated_bytes)(case, path.read_bytes())
        )


def _difference(old, new):
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return {key: _difference(old.get(key), new.get(key)) for key in old | new if old.get(key) is not new.get(key)}


@target
def checkpoint(case):
    _mutate_folder(case, case.seed_file("folders/*"))
    path, *projector = puna.convert("folder", "out.gguf")
    puna.fit(path, projector=next(iter(projector), None))
    puna.load_tokenizer(path).tokenize(TEXT, add_special=True, parse_special=True)


@target
def peft(case):
    _mutate_folder(case, seed := case.seed_file("adapters/*.peft"))
    puna.convert("folder", "out.gguf", base=case.seeds / "folders" / seed.stem)
    puna.fit(case.seeds / "models" / seed.stem, adapters="out.gguf")


@target
def picture(case):
    seed = case.seed_file("projectors/*")
    size = case.choice([(21, 13), (21, 13), (1, 1), (1, 900), (3000, 2)])
    mode = case.choice(_MODES[kind := case.choice(list(_MODES))])
    exif = Image.Exif()
    exif[0x0112] = case.randrange(10)  # its orientation
    Image.open(case.seeds / "picture.png").resize(size).convert(mode).save(file := io.BytesIO(), kind, exif=exif)
    case.note(seed.name, size, kind, mode)
    data = mutated_bytes(case, file.getvalue(), case.choice([80, None])) if case.random() < 0.8 else file.getvalue()
    loaded(case.seeds / "models" / seed.name, projector=seed).generate("Why?", images=[data], max_tokens=1)


@cache
def _stored(seeds):
    store.create_from_modelfile("sound", MODELFILE, seeds)
    return next(home().rglob("manifests/*/*/sound/latest"))


@target
def manifest(case):
    sound = _stored(case.seeds)
    listed = json.loads(sound.read_text())
    layer = case.choice([listed["config"], *listed["layers"]])
    blob = sound.parents[4] / "blobs" / layer["digest"].replace(":", "-")
    if layer["mediaType"].endswith(("json", "params", "messages")):
        more = {"renderer": "qwen3.5", "parser": "qwen3.5", "num_thread": 1, "num_gpu": 0, "num_predict": 2, "seed": 1}
        value = json.loads(blob.read_text())
        case.note(value := mutated(case, with_some(case, value, more) if isinstance(value, dict) else value))
        data = as_json(value).encode()
        layer |= {"digest": f"sha256:{hashlib.sha256(data).hexdigest()}", "size": len(data)}
        blob.with_name(layer["digest"].replace(":", "-")).write_bytes(data)
    else:
        case.note(
            _difference(listed, listed := mutated(case, listed, [each["mediaType"] for each in listed["layers"]]))
        )
    sound.with_name("odd").write_text(as_json(listed))
    try:
        assert "sound:latest" in [model.name for model in store.models()], "a sound model is not listed"
        for call in (lambda: store.show("sound:odd").plain(), lambda: store.copy("sound:odd", "copy")):
            with refusable():
                call()
        with puna.load("sound:odd", **SETTINGS) as model:
            model.chat("Why?", max_tokens=1) if case.random() < 0.3 else model.generate("Why?", max_tokens=1)
    finally:
        store.delete("sound:odd")
