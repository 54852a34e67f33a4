import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest
from huggingface_hub import constants
from support.stores import files_of, put_in_cache, shards, weights
from support.tiny import tiny

import puna
from puna import store
from puna.errors import ModelFileError, ModelNotFoundError, PunaError, RequestError
from puna.gguf import read
from puna.store.tags import choose, gguf_models

SHARDS = {f"Q8_0/m-Q8_0-0000{i}-of-00002.gguf": data for i, data in enumerate(shards(2, 2), 1)}
FILES = {
    "m-Q4_K_M.gguf": weights(1),
    "mtp-m-Q4_K_M.gguf": weights(9),
    "mmproj-BF16.gguf": weights(3, "clip"),
    "mmproj-F16.gguf": weights(4, "clip"),
    **SHARDS,
}


def downloaded(hub):
    return sorted(name for name, _ in hub.downloads)


def test_a_gguf_repository(hub, home):
    hub.repositories["owner/gguf"] = FILES
    default = store.resolve("owner/gguf")
    sharded = store.pull("hf.co/owner/gguf:q8_0")
    assert [path.read_bytes() for path in (default.path, *default.projectors)] == [weights(1), weights(4, "clip")]
    assert [path.read_bytes() for path in read(sharded.path).paths] == list(SHARDS.values())
    assert (sharded.details.parameter_size, sharded.details.families) == ("200K", ["llama", "clip"])
    assert downloaded(hub) == [*SHARDS, "m-Q4_K_M.gguf", "mmproj-F16.gguf"]
    with pytest.raises(ModelNotFoundError, match="m-Q8_0, m-Q4_K_M"):
        store.resolve("owner/gguf:q2_k")

    hub.requests.clear()
    assert store.resolve("OWNER/gguf:Q8_0") == sharded and not hub.requests
    for model in store.models():
        store.delete(model.name)
    assert not any(files_of(home).values())


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(
    ("file", "own", "expected"),
    [
        ("chat_template.jinja", "", "Beside Hi"),
        ("tokenizer_config.json", "", "Beside Hi"),
        ("chat_template.jinja", "Own", "Own"),
    ],
)
def test_a_file_without_a_template_gets_its_repositorys(hub, tmp_path, cached, file, own, expected):
    key = "tokenizer.chat_template"
    puna.edit(tiny("llama").gguf, tmp_path / "m.gguf", **({"set": {key: own}} if own else {"remove": [key]}))
    source = "Beside {{ messages[-1].content | trim }}"
    beside = json.dumps({"chat_template": source}) if file.endswith(".json") else source
    files = {"Q8_0/m-Q8_0.gguf": (tmp_path / "m.gguf").read_bytes(), file: beside.encode()}
    if cached:
        put_in_cache(tmp_path / "hf", "owner/gguf", files)
    else:
        hub.repositories["owner/gguf"] = files
    model = store.resolve("owner/gguf:Q8_0")
    store.create_from_modelfile("again", store.show(model).modelfile, tmp_path)
    for name in (model.name, "again"):
        with puna.load(name, device="reference") as loaded:
            assert loaded.apply_template("Hi") == expected


def test_a_damaged_template_beside_a_file_is_left_out(hub, caplog):
    hub.repositories["owner/gguf"] = FILES | {"tokenizer_config.json": b"{"}
    assert store.pull("owner/gguf").template == "" and "template is left out" in caplog.text


def test_a_download_is_resumed_and_checked(hub):
    hub.repositories["owner/gguf"] = {"m.gguf": weights(1)}
    hub.cut_at = 1000
    with pytest.raises(ModelNotFoundError, match="try again"):
        store.pull("owner/gguf")
    hub.cut_at = None
    hub.spoil = True
    with pytest.raises(ModelFileError, match="damaged"):
        store.pull("owner/gguf")
    hub.spoil = False
    assert store.pull("owner/gguf").path.read_bytes() == weights(1)
    assert [start for _, start in hub.downloads] == [0, 1000, 1000, 0]


def test_the_cache_that_the_hubs_client_makes_is_used_in_place(hub, tmp_path):
    hub.repositories["owner/gguf"] = FILES
    cache = tmp_path / "hf"
    for file in FILES:
        huggingface_hub.hf_hub_download("owner/gguf", file, cache_dir=cache, endpoint=hub.url)
    before = files_of(cache)
    hub.downloads.clear()

    assert {model.name for model in store.models()} == {"hf.co/owner/gguf:Q4_K_M", "hf.co/owner/gguf:Q8_0"}
    model = store.find("owner/gguf:q8_0")
    assert model.origin == "huggingface" and cache in model.path.parents and model.projectors
    with pytest.raises(RequestError, match="Hugging Face cache"):
        store.delete(model.name)
    assert store.pull("owner/gguf").origin == "puna" and not hub.downloads
    store.delete("owner/gguf")
    store.copy(model.name, "mine")
    assert files_of(cache) == before
    shutil.rmtree(cache)
    assert len(read(store.find("mine").path).tensors) == 2


def test_a_checkpoint_is_downloaded_and_converted_once(hub, blobs):
    unneeded = {"pytorch_model.bin": b"x", "onnx/config.json": b"x", "other.safetensors": b"x", "README.md": b"x"}
    hub.repositories["owner/Tiny"] = files_of(tiny("bert").folder) | unneeded
    with ThreadPoolExecutor() as pool:
        path, same = pool.map(store.locate, ["owner/Tiny:q8_0"] * 2)
    assert path == same == store.pull("owner/Tiny:q8_0").path
    assert downloaded(hub).count("model.safetensors") == 1 and not set(downloaded(hub)) & set(unneeded)
    metadata = read(path).metadata
    assert [metadata[key] for key in ("general.name", "general.file_type", "bert.pooling_type")] == ["Tiny", 7, 1]
    assert len(blobs()) == 2  # the checkpoint itself is not kept
    assert store.show("owner/Tiny:q8_0").capabilities == ["embedding"]


def test_a_cached_checkpoint_is_converted_without_the_network(tmp_path):
    put_in_cache(tmp_path / "hf", "owner/tiny", files_of(tiny("llama").folder))
    assert read(store.locate("owner/tiny")).tensors.keys() == read(tiny("llama").gguf).tensors.keys()


def test_a_sharded_and_gated_checkpoint(hub, tmp_path, monkeypatch):
    tiny("llama").model.save_pretrained(tmp_path / "shards", max_shard_size="200KB")
    tiny("llama").tokenizer.save_pretrained(tmp_path / "shards")
    hub.repositories["owner/gated"] = files_of(tmp_path / "shards")
    hub.tokens["owner/gated"] = "secret"
    with pytest.raises(ModelNotFoundError, match="is gated"):
        store.locate("owner/gated")
    monkeypatch.setenv("HF_TOKEN", "secret")
    assert read(store.locate("owner/gated")).tensors.keys() == read(tiny("llama").gguf).tensors.keys()


def test_a_gated_repository_of_gguf_files(hub, monkeypatch):
    hub.repositories["owner/gated"] = FILES
    hub.tokens["owner/gated"] = "secret"
    with pytest.raises(ModelNotFoundError, match=r"is gated.*HF_TOKEN"):
        store.pull("owner/gated")
    monkeypatch.setenv("HF_TOKEN", "secret")
    assert store.pull("owner/gated").path.read_bytes() == weights(1)


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        (["mtp-m-Q8_0.gguf", "eagle3-m-Q8_0.gguf", "dflash-m-Q8_0.gguf"], "mtp-m-Q8_0.gguf"),
        (["dflash-m-F16.gguf", "m-EAGLE3-BF16.gguf", "m-EAGLE3-Q8_0.gguf"], "m-EAGLE3-Q8_0.gguf"),
        (["MTP/m-Q8_0-MTP.gguf"], "MTP/m-Q8_0-MTP.gguf"),
        (["dflash-F16.gguf"], "dflash-F16.gguf"),
        (["dflash-F16.gguf", "other-Q8_0.gguf"], None),
        (["eagle3-other-Q8_0.gguf"], None),
        (["dspark-m-Q8_0.gguf", "mmproj-mtp-m.txt"], None),
    ],
)
def test_a_draft_comes_with_its_model(hub, tmp_path, monkeypatch, others, expected):
    files = {"m-Q4_K_M.gguf": weights(1), **{name: name.encode() for name in others}}
    hub.repositories["owner/gguf"] = files
    put_in_cache(tmp_path / "hf", "owner/cached", files)
    for name, data in files.items():
        (tmp_path / "own" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "own" / name).write_bytes(data)
    found = [store.pull("owner/gguf"), store.resolve("owner/cached"), store.resolve(tmp_path / "own/m-Q4_K_M.gguf")]
    assert [each.draft and each.draft.read_text() for each in found] == [expected] * 3


@pytest.mark.parametrize(
    "draft",
    [
        "eagle3-m-Q4_K_M.gguf",
        "dflash-m-Q8_0.gguf",
        "DSpark-m-BF16.gguf",
        "m-EAGLE3-Q4_K_M.gguf",
        "m-Q8_0.dflash.gguf",
        "MTP/m-Q8_0.gguf",
        "draft-m-Q4_K_M.gguf",
    ],
)
def test_a_draft_is_never_taken_for_the_model(hub, tmp_path, monkeypatch, draft):
    files = {"m-MTP-MXFP4.gguf": weights(1), draft: weights(2)}
    hub.repositories["owner/gguf"] = files
    assert store.pull("owner/gguf").path.read_bytes() == weights(1)
    with pytest.raises(ModelNotFoundError, match=r"one of m-MTP-MXFP4$"):
        store.pull("owner/gguf:q8_0")

    put_in_cache(tmp_path / "hf", "owner/cached", files)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert {model.name for model in store.models()} == {"hf.co/owner/gguf:latest", "hf.co/owner/cached:MXFP4"}
    assert store.locate("owner/cached").read_bytes() == weights(1)


def test_without_q4_k_m_the_default_is_q8_0(hub):
    hub.repositories["owner/gguf"] = {"m-F16.gguf": weights(1), "m-Q8_0.gguf": weights(2)}
    assert store.pull("owner/gguf").path.read_bytes() == weights(2)


def test_a_checkpoint_whose_weights_have_another_name(hub):
    files = files_of(tiny("llama").folder)
    files["tuned.safetensors"] = files.pop("model.safetensors")
    hub.repositories["owner/tuned"] = files
    assert read(store.locate("owner/tuned")).tensors.keys() == read(tiny("llama").gguf).tensors.keys()


def test_refusals_come_before_any_weights(hub, monkeypatch):
    files = files_of(tiny("llama").folder)
    hub.repositories = {"owner/tiny": files, "owner/odd": files | {"config.json": b'{"architectures": ["Odd"]}'}}
    for name, cause in {"owner/absent": "check the name", "owner/tiny:q3": "choose one", "owner/odd": "'Odd'"}.items():
        with pytest.raises(PunaError, match=cause):
            store.locate(name)
    hub.spoil = True
    with pytest.raises(ModelFileError, match=r"\.jinja|\.json"):
        store.locate("owner/tiny")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelNotFoundError, match="HF_HUB_OFFLINE"):
        store.locate("owner/tiny")
    assert "model.safetensors" not in downloaded(hub)


def test_a_hub_that_is_down(hub):
    hub.respond = lambda request, path: None
    with pytest.raises(ModelNotFoundError, match="cannot download owner/tiny"):
        store.locate("owner/tiny")


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("q4_k_m", ["m-Q4_K_M"]),
        ("ud-q4_k_m", ["m-UD-Q4_K_M"]),
        ("f16", ["m.f16"]),
        ("m-bf16.gguf", ["m-BF16"]),
        ("q4_k", []),
        ("q6_k", []),
        ("q5_0", ["large-Q5_0", "small-Q5_0"]),
    ],
)
def test_tags_pick_whole_words(tag, expected):
    names = [
        "m-Q4_K_M",
        "m-UD-Q4_K_M",
        "m.f16",
        "m-BF16",
        "mmproj-f16",
        "m-Q6_K-00001-of-00002",
        "large-Q5_0",
        "small-Q5_0",
    ]
    assert choose(list(gguf_models([f"{name}.gguf" for name in names])), tag) == expected
