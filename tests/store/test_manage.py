import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.hub import digest
from support.stores import files_of, put, put_in_ollama, shards, weights
from support.tiny import tiny

from puna import store
from puna.errors import ModelFileError, ModelNotFoundError, RequestError, UnsupportedError
from puna.gguf import read
from puna.store import Recipe, modelfile, names

MODELFILE = '''# A comment
FROM ./my model.gguf
from projector.gguf
DRAFT draft.gguf
PARAMETER temperature .5
parameter NUM_CTX\t64
PARAMETER stop "<a> "
PARAMETER stop <b>
TEMPLATE """{{ .System }} "quoted"
# not a comment
{{ .Prompt }}"""
SYSTEM Say "hi" # still the prompt
MESSAGE user One?
MESSAGE assistant "Two,
three."
LICENSE MIT
REQUIRES 0.14.0
RENDERER qwen3.5
PARSER qwen3.5
'''


def uploaded(files):
    for data in files.values():
        store.add_blob(digest(data), [data])
    return {name: digest(data) for name, data in files.items()}


@pytest.fixture
def base(tmp_path):
    for name, data in {"my model": weights(1), "projector": weights(2, "clip"), "draft": weights(3)}.items():
        put(tmp_path / f"{name}.gguf", data)
    return store.create_from_modelfile("base", MODELFILE, tmp_path)


def test_a_modelfile_is_understood(base, tmp_path):
    put(tmp_path / "my model.gguf", b"the user's file may change")
    assert [path.read_bytes() for path in (base.path, base.draft)] == [weights(1), weights(3)]
    assert base.parameters == {"temperature": 0.5, "num_ctx": 64, "stop": ["<a> ", "<b>"]}
    assert base.template == '{{ .System }} "quoted"\n# not a comment\n{{ .Prompt }}'
    assert base.system == 'Say "hi" # still the prompt'
    assert base.messages == [{"role": "user", "content": "One?"}, {"role": "assistant", "content": "Two,\nthree."}]
    assert (base.licenses, base.requires, base.renderer, base.parser) == (["MIT"], "0.14.0", "qwen3.5", "qwen3.5")
    shown = store.show("base")
    assert shown.capabilities == ["completion", "tools", "thinking", "vision"]
    assert shown.tensors == [{"name": "t0", "type": "F32", "shape": [1000, 100]}]
    assert shown.parameters.split("\n")[1] == 'stop                           "<a> "'


def test_the_shown_modelfile_makes_the_same_model(base, tmp_path):
    assert store.create_from_modelfile("again", store.show("base").modelfile, tmp_path).digest == base.digest


def test_any_text_survives_a_modelfile(base):
    @settings(derandomize=True, max_examples=300, deadline=None)
    @given(st.text('"\n #aé\t\u2028', min_size=1).filter(lambda text: not re.search(r'"""\s*\n', text)))
    def check(text):
        model = replace(base, system=text, parameters={"stop": [text]}, messages=[{"role": "user", "content": text}])
        parsed = modelfile.parse(modelfile.write(model))
        assert (parsed.system, parsed.parameters, parsed.messages) == (text, model.parameters, model.messages)

    check()


@pytest.mark.parametrize(
    ("lines", "error", "cause"),
    [
        ("FORM x", RequestError, "line 2.*'form'"),
        ("\nSYSTEM", RequestError, "line 3.*no value"),
        ('SYSTEM """open', RequestError, "close"),
        ("PARAMETER heat 1", RequestError, "no parameter 'heat'"),
        ("PARAMETER temperature 0,5", RequestError, "such as 0.5"),
        ("PARAMETER temperature nan", RequestError, "temperature"),
        ("PARAMETER top_p 7", RequestError, "top_p"),
        ("MESSAGE robot hi", RequestError, "role"),
        ("TEMPLATE {{ if .System }}", RequestError, "no end"),
        ("REQUIRES soon", RequestError, "version"),
        ("PARSER odd", UnsupportedError, "no parser"),
        ("RENDERER odd", UnsupportedError, "odd"),
        ("ADAPTER draft.gguf", RequestError, "neither a LoRA"),
        ("FROM draft.gguf", ModelFileError, "more than one model"),
        ("DRAFT absent.gguf", ModelNotFoundError, "nothing at"),
    ],
)
def test_a_bad_modelfile_changes_nothing(base, tmp_path, lines, error, cause):
    with pytest.raises(error, match=cause):
        store.create_from_modelfile("base", f"FROM base\n{lines}", tmp_path)
    assert store.models() == [base]


def test_a_model_inherits_and_shares(base, blobs):
    child = store.create("child", Recipe(base="base", system="New.", parameters={"stop": "c"}, licenses=["More"]))
    assert (child.path, child.draft, child.template, child.messages) == (
        base.path,
        base.draft,
        base.template,
        base.messages,
    )
    assert (child.system, child.licenses, child.details.parent_model) == ("New.", ["MIT", "More"], "base:latest")
    assert child.parameters == base.parameters | {"stop": ["c"]}
    with pytest.raises(UnsupportedError, match="q4_X"):
        store.create("child", Recipe(base="base", quantize="q4_X"))

    assert store.copy("child", "ada/copy:v1").digest == child.digest
    store.delete("base")
    store.delete("CHILD")
    assert [model.path.read_bytes() for model in store.models()] == [weights(1)]
    store.delete("ada/copy:v1")
    assert not blobs()


def test_a_model_from_uploaded_blobs(blobs):
    files = {f"m-0000{i}-of-00002.gguf": data for i, data in enumerate(shards(1, 2), 1)}
    assert len(read(store.create("sharded", Recipe(files=uploaded(files))).path).tensors) == 2
    checkpoint = uploaded(files_of(tiny("llama").folder))
    assert store.create("made", Recipe(files=checkpoint, quantize="q8_0")).details.quantization_level == "Q8_0"
    assert not store.has_blob(checkpoint["model.safetensors"])


@pytest.mark.parametrize(
    "sources",
    [["m-00002-of-00002.gguf", "./m-00001-of-00002.gguf"], ["m-*.gguf"], ["../here/m-00001-of-00002.gguf", "m-*"]],
)
def test_a_split_model_counts_once_whichever_shards_are_named(tmp_path, sources):
    files = [put(tmp_path / "here" / f"m-0000{i}-of-00002.gguf", data) for i, data in enumerate(shards(1, 2), 1)]
    text = "".join(f"FROM {source}\n" for source in sources)
    model = store.create_from_modelfile("joined", text, tmp_path / "here")
    assert [path.read_bytes() for path in read(model.path).paths] == shards(1, 2)
    sent = []
    store.recipe_of_modelfile(text, tmp_path / "here", lambda file, _: sent.append(file), lambda _: None)
    assert sent == files


def test_the_model_is_quantized_also_after_its_projector(tmp_path):
    put(tmp_path / "projector.gguf", weights(2, "clip"))
    text = f"FROM projector.gguf\nFROM {tiny('llama').gguf}"
    assert store.create_from_modelfile("x", text, tmp_path, quantize="q8_0").details.quantization_level == "Q8_0"


@pytest.mark.parametrize(
    "stem", ["tuned [v2]", "模型, l'été & co", ".hidden", "-a:b?", "./out/deep/m", "out\\m", "100%"]
)
def test_an_uploaded_file_may_have_any_name(stem):
    files = {f"{stem}-0000{i}-of-00002.gguf": data for i, data in enumerate(shards(1, 2), 1)}
    assert len(read(store.create("odd", Recipe(files=uploaded(files))).path).tensors) == 2


def test_gguf_files_and_stored_models_are_quantized(blobs):
    model = tiny("llama", wide=True)
    store.create_from_modelfile("floats", f"FROM {model.gguf}\nSYSTEM Kept.", model.folder)
    small = store.create("small", Recipe(base="floats", quantize="q4_K_M"))
    assert (small.details.quantization_level, small.system) == ("Q4_K_M", "Kept.")
    assert read(small.path).tensors["blk.0.ffn_up.weight"].format.name == "Q4_K"
    assert store.create_from_modelfile("file", f"FROM {model.gguf}", model.folder, quantize="q4_k").path == small.path
    assert store.create("again", Recipe(base="small", quantize="Q4_K_M")).path == small.path
    with pytest.raises(RequestError, match="already Q"):
        store.create("twice", Recipe(base="small", quantize="q2_k"))


def test_a_blob_must_match_its_digest(blobs):
    with pytest.raises(RequestError, match="have the digest"):
        store.add_blob(digest(b"one"), [b"other"])
    assert not blobs()


@pytest.mark.parametrize("name", ["../m.gguf", "/m.gguf", "a/../../m.gguf", "..\\m.gguf", "", ".. /m.gguf", "m\0.gguf"])
def test_a_recipe_names_no_path(name):
    with pytest.raises(RequestError, match="plain name"):
        store.create("x", Recipe(files={name: uploaded({"m": weights(1)})["m"]}))


def test_a_path_is_not_a_name(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModelNotFoundError):
        store.create("x", Recipe(base="draft.gguf"))
    calls = [store.find, store.delete, store.pull, store.has_blob, lambda name: store.copy("base", name)]
    for name in [str(tmp_path / "draft.gguf"), "./draft.gguf", "../base", "base:..", "a/../b", "base\n", "é", ""]:
        for call in calls:
            with pytest.raises(RequestError):
                call(name)


@settings(derandomize=True, max_examples=300)
@given(st.text("a.-/:1\\", max_size=14))
def test_a_name_is_refused_or_has_four_plain_parts(text):
    try:
        name = names.parse(text)
    except RequestError:
        return
    assert all(re.fullmatch(r"\w[\w.:-]*", part) for part in name) and names.parse(str(name)) == name


def test_ollamas_models_are_used_in_place_and_never_changed(registry, tmp_path, caplog):
    folder = tmp_path / "ollama"
    registry.add("library/theirs:1b", model=weights(1), system=b"Theirs.")
    registry.add("library/remote:cloud")
    for name in registry.manifests:
        put_in_ollama(folder, registry, name)
    before = files_of(folder)

    [model] = store.models()
    assert (model.name, model.origin, model.system) == (
        "theirs:1b",
        "ollama",
        "Theirs.",
    ) and "remote:cloud" in caplog.text
    assert folder in store.locate("theirs:1b").parents
    with pytest.raises(RequestError, match="ollama rm"):
        store.delete("theirs:1b")
    store.copy("theirs:1b", "copy")
    store.create("theirs:1b", Recipe(base="theirs:1b", system="Mine."))
    assert store.find("theirs:1b").system == "Mine."
    store.delete("copy")
    store.delete("theirs:1b")
    assert store.models() == [model] and files_of(folder) == before and not registry.requests


def test_a_damaged_model_is_named_and_can_be_removed(base, home):
    base.path.write_bytes(b"short")
    with pytest.raises(ModelFileError, match="cut short"):
        store.find("base")
    next(home.glob("models/v1/manifests/*/*/*/*")).write_text("{")
    assert store.models() == []
    store.delete("base")
    with pytest.raises(ModelNotFoundError):
        store.delete("base")


def test_a_models_own_messages_hold_no_images(base):
    with pytest.raises(RequestError, match="cannot hold images"):
        store.create("x", Recipe(base="base", messages=[{"role": "user", "content": "Hi", "images": ["AA=="]}]))
