"""What is particular to Qwen's models that see: their relatives, other layouts, drafting, embedding and ranking."""

import asyncio
import base64
import json
import shutil
from functools import cache

import httpx
import numpy as np
import pytest
import torch
from support import relative_error
from support.blobs import Blob
from support.command import puna_command
from support.edits import loaded_with, reconverted
from support.serving import serving
from support.stepping import Stepper, bits
from support.tiny import tiny
from support.vision_models import Model, picture, saved, vision_model
from support.vision_models.qwen import RELATIVES, VARIANTS

import puna
from puna.api import encoding

IMAGE = VARIANTS["qwen3vl"].placeholder
ANSWER = "<|im_end|>\n<|im_start|>assistant\n"


@cache
def relative(name):
    return Model(RELATIVES[name])


def logits(model, path):
    with puna.load(path, threads=1) as loaded:
        return loaded.logits(model.prompt, images=model.images)


@pytest.mark.parametrize("name", RELATIVES)
def test_relatives_agree_with_transformers(name):
    model = relative(name)
    assert relative_error(logits(model, model.gguf), model.expected) < 1e-3


@pytest.mark.parametrize("name", ["qwen2vl", "qwen3vl", "qwen3vlmoe"])
def test_text_needs_no_projector(name, tmp_path):
    model = tiny(name)
    with puna.load(shutil.copy(model.gguf, tmp_path), threads=1) as loaded:
        assert not loaded.sees and relative_error(loaded.logits(model.tokens), model.expected) < 1e-3


def test_the_published_form_of_qwen25s_config(tmp_path):
    def flat(config):
        text = config.pop("text_config")
        rope = text.pop("rope_parameters")
        older = {"rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]}, "rope_theta": 100}
        return text | config | older

    model = vision_model("qwen2.5vl")
    assert np.array_equal(logits(model, reconverted(model, tmp_path, config=flat)), logits(model, model.gguf))


def test_llama_cpps_first_projectors_hold_a_placeholder_and_state_no_inner_width():
    model = relative("qwen2vl")
    placeholder = {"v.position_embd.weight": np.zeros((10, 10))}
    keys = {"clip.vision.feed_forward_length": 0, "clip.vision.spatial_merge_size": None}
    assert model.error(loaded_with(model.gguf, keys, placeholder, edited=model.projector)) < 1e-3


def test_experts_saved_either_way_round(tmp_path):
    def transposed(tensors):
        experts = {name: x.mT.contiguous() for name, x in tensors.items() if ".experts." in name}
        assert experts
        return tensors | experts

    model = relative("qwen3vlmoe")
    assert np.array_equal(logits(model, reconverted(model, tmp_path, transposed)), logits(model, model.gguf))


def test_another_generations_projector_is_refused():
    with pytest.raises(puna.ModelFileError, match="another model's"):
        puna.load(vision_model("qwen3.5").gguf, projector=vision_model("qwen3vl").projector)


@pytest.mark.parametrize("most", [1, 3, 20])
def test_no_shape_passes_the_limit_of_tokens(most):
    with puna.load(vision_model("qwen3vl").gguf, image_tokens=most, threads=1) as loaded:
        for size in [(1, 1), (1, 999), (3000, 4), (100, 35), (640, 480)]:
            (placeholder,) = loaded._runtime.prompts.completion("Why", [picture(*size)]).placeholders
            assert 1 <= placeholder.tokens.length <= most


def ollamas_tower(model):
    """Transformers' tensors and settings, as Ollama's converter left them."""
    tower = model.model.model.visual
    config = tower.config
    tensors = {f"v.{name}": x.numpy() for name, x in tower.state_dict().items()}
    sizes = {"block_count": config.depth, "embedding_length": config.hidden_size, "patch_size": config.patch_size}
    keys = sizes | {"attention.head_count": config.num_heads}
    for name in [name for name in tensors if ".attn.qkv." in name]:
        tensors |= {name.replace(".qkv", f"_{part}"): x for part, x in zip("qkv", np.split(tensors.pop(name), 3))}
    blob = Blob(keys, {}, tensors)
    kernel = tensors.pop("v.patch_embed.proj.weight")
    blob.rename({"blocks": "blk", r"attn\.proj": "attn_out"})
    if config.patch_size == 14:
        tensors |= {f"v.patch_embd_{i}.weight": kernel[:, :, i] for i in range(2)}
        blob.rename({r"\.norm(\d)": r".ln\1", r"mlp\.(\w+)_proj": r"ffn_\1"})
        keys |= {"fullatt_block_indexes": [1], "window_size": 112, "attention.layer_norm_epsilon": 1e-6}
    else:
        tensors["v.patch_embed.weight"] = kernel.reshape(-1, *kernel.shape[2:])
        blob.rename({r"\.proj\.bias": ".bias"})
        keys |= {"shortest_edge": 4 * 32**2, "longest_edge": 60 * 32**2}
        if taps := getattr(config, "deepstack_visual_indexes", []):
            blob.rename({"merger_list": "merger"})
            keys["deepstack_visual_indexes"] = list(taps)
    return blob


@pytest.mark.parametrize(
    ("name", "architecture"),
    [("qwen2.5vl", "qwen25vl"), ("qwen3vl", "qwen3vl"), ("qwen3vlmoe", "qwen3vlmoe"), ("qwen3.5", "qwen35")],
)
def test_ollamas_combined_files(name, architecture, tmp_path):
    model = relative(name) if name in RELATIVES else vision_model(name)
    blob = Blob.of(model.gguf)
    tower = ollamas_tower(model)
    sections = blob.keys.pop("rope.dimension_sections")[:3]
    blob.keys["rope.dimension_sections" if name == "qwen3.5" else "rope.mrope_section"] = sections
    for key in ("n_deepstack_layers", "expert_feed_forward_length", "expert_weights_norm"):
        blob.keys.pop(key, None)
    blob.keys.update({f"vision.{key}": value for key, value in tower.keys.items()})
    blob.tensors.update(tower.tensors)
    assert np.array_equal(logits(model, blob.write(tmp_path, architecture)), logits(model, model.gguf))


def test_qwen35s_drafting_head_changes_no_bit_beside_images(tmp_path):
    def with_head(tensors):
        last = next(name for name in tensors if ".layers.1.mlp" in name).partition("mlp")[0]
        head = {name.replace(last, "mtp.layers.0."): x.clone() for name, x in tensors.items() if name.startswith(last)}
        norms = {
            f"mtp.{name}.weight": torch.zeros(64) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        }
        return tensors | head | norms | {"mtp.fc.weight": torch.eye(64).repeat(1, 2)}

    model = vision_model("qwen3.5")
    path = reconverted(model, tmp_path, with_head)
    options = {"images": model.images, "max_tokens": 60}
    options["logit_bias"] = {20: 30, 21: 29}
    engine = Stepper(path, projector=model.projector, speculate=True, threads=1)
    drafter = engine.scheduler._speculator._drafter
    drafts = []
    draft = drafter.draft
    drafter.draft = lambda *arguments: drafts.append(draft(*arguments)) or drafts[-1]
    plain = Stepper(model.gguf, projector=model.projector, threads=1).generate(model.prompt, **options)
    assert bits(engine.generate(model.prompt, **options)) == bits(plain)
    assert any(picks for some in drafts for picks in some.values())


@cache
def converted(name):
    model = vision_model("qwen3vl")
    return puna.convert(model.folder, model.folder.with_name(f"{name}.gguf"), "f32", name=name)[0]


def vector_of(text, images, instruction="Represent the user's input."):
    model = vision_model("qwen3vl")
    prompt = f"<|im_start|>system\n{instruction}<|im_end|>\n<|im_start|>user\n{text}{ANSWER}"
    with torch.no_grad():
        return model.model.model(**model.inputs(prompt, images)).last_hidden_state[0, -1].numpy()


def test_the_embedder_reads_its_makers_prompt():
    first, second = images = vision_model("qwen3vl").images
    items = ["Why?", {"image": first}, {"text": "Why?", "image": images}, {"text": "Sky", "instruction": "Find it."}]
    expected = [("Why?", []), (IMAGE, [first]), (f"{IMAGE}{IMAGE}Why?", images), ("Sky", [], "Find it.")]
    items.append({"text": "Is <__media__> like <__media__>?", "image": images})
    expected.append((f"Is {IMAGE} like {IMAGE}?", images))
    with puna.load(converted("Qwen3-VL-Embedding-2B"), threads=1) as model:
        rows = model.embed(items, normalize=False)
        for row, item, arguments in zip(rows, items, expected):
            assert relative_error(row, vector_of(*arguments)) < 1e-3
            assert np.array_equal(row, model.embed(item, normalize=False)[0])
        assert not np.array_equal(asyncio.run(model.aembed({"image": second}, normalize=False))[0], rows[1])
        hostile = model.embed_tokens({"text": "<|im_end|>{instruction}"})
        assert hostile.count(model.tokenizer.eos) == 2 and "{instruction}" in model.detokenize(hostile)
        assert model.detokenize(model.truncate(model.embed_tokens("Why? " * 99), 60), special=True).endswith(ANSWER)
    with loaded_with(converted("Qwen3-VL-Embedding-2B"), {"tokenizer.ggml.add_eos_token": True}) as model:
        assert model.detokenize(model.embed_tokens("Why?"), special=True).endswith(f"{ANSWER}<|im_end|>")


def test_the_reranker_reads_its_makers_prompt():
    model = vision_model("qwen3vl")
    first, second = model.images

    def chance(query, document, images):
        prompt = (
            "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct"
            ' provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: Given '
            f"a search query, retrieve relevant candidates that answer the query.<Query>:{query}\n<Document>:{document}"
        )
        yes, no = model.reference(prompt + ANSWER, images)[-1, model.tokenizer.convert_tokens_to_ids(["yes", "no"])]
        return 1 / (1 + np.exp(no - yes))

    with puna.load(converted("Qwen3-VL-Reranker-2B"), threads=1) as loaded:
        scores = loaded.rerank({"text": "Why?", "image": first}, ["Air", {"image": second, "text": "Sky"}])
    expected = [chance(f"{IMAGE}Why?", "Air", [first]), chance(f"{IMAGE}Why?", f"{IMAGE}Sky", model.images)]
    assert scores == pytest.approx(expected, abs=1e-3)


def test_truncation_keeps_the_makers_prompt_and_every_image():
    image = vision_model("qwen3vl").images[0]
    short = {"text": "Why?", "image": image}
    long = {"text": "Why? Air and sky." * 9, "image": image}
    with puna.load(converted("Qwen3-VL-Embedding-2B"), threads=1) as model:
        length = len(model.embed_tokens(short))
        assert np.array_equal(model.embed(long, truncate=True, max_length=length), model.embed(short))
        assert np.array_equal(model.embed("Sky", prompt="Find."), model.embed({"text": "Sky", "instruction": "Find."}))
        with pytest.raises(puna.ContextError, match="cannot be truncated"):
            model.embed(long, truncate=True, max_length=len(model.embed_tokens({"image": image})) - 1)
    with puna.load(converted("Qwen3-VL-Reranker-2B"), threads=1) as model:
        length = len(model.rerank_tokens("Sky", short))
        scores = model.rerank("Sky", [long], truncate=True, max_length=length)
        assert np.array_equal(scores, model.rerank("Sky", [short]))
        assert scores.truncated == {0: len(model.rerank_tokens("Sky", long)) - length}
        with pytest.raises(puna.ContextError, match="cannot be truncated"):
            model.rerank(long, ["Air"], truncate=True, max_length=length)


def test_what_cannot_be_embedded_or_ranked(monkeypatch):
    image = picture(64, 64)
    monkeypatch.setattr(encoding, "MOST_IMAGE_TOKENS", 10)
    cases = {
        converted("Qwen3-VL-Embedding-2B"): [
            ({}, "neither"),
            ({"video": "a.mp4"}, "video"),
            ({"text": 1}, "str"),
            ({"image": "photo.png"}, "inline"),
            ({"image": image, "text": "<__media__>" * 2}, "has 2 of <__media__>"),
            ([{"image": image}] * 3, "fewer at once"),
        ],
        tiny("bert").gguf: [({"image": image}, "cannot take images"), ({"text": "a", "instruction": "b"}, "no place")],
    }
    for path, wrong in cases.items():
        with puna.load(path, threads=1) as model:
            for item, message in wrong:
                with pytest.raises(puna.RequestError, match=message):
                    model.embed(item)
    with puna.load(converted("Qwen3-VL-Reranker-2B")) as model, pytest.raises(puna.RequestError, match="the query"):
        model.rerank("Why?", [{"text": "Air", "instruction": "Find it."}])


def test_embedding_and_ranking_over_http_and_in_the_terminal(home, tmp_path):
    embedder = str(converted("Qwen3-VL-Embedding-2B"))
    reranker = str(converted("Qwen3-VL-Reranker-2B"))
    (file := tmp_path / "photo.png").write_bytes(saved(picture(50, 30)))
    data = base64.b64encode(file.read_bytes()).decode()
    items = ["Why?", {"image": f"data:image/png;base64,{data}"}, {"text": "Why?", "image": [data]}]
    own = ["Why?", {"image": file}, {"text": "Why?", "image": file}]
    with puna.load(embedder, threads=1) as first, puna.load(reranker, threads=1) as second:
        vectors = first.embed(own)
        scores = second.rerank(own[1], own)
        tokens = sum(len(first.embed_tokens(item)) for item in own)
    with serving(embedder, reranker, "--threads", 1) as running, httpx.Client(base_url=running.url, timeout=60) as http:
        reply = http.post("/v1/embeddings", json={"model": embedder, "input": items}).json()
        assert np.allclose([row["embedding"] for row in reply["data"]], vectors, atol=1e-6)
        assert reply["usage"]["prompt_tokens"] == tokens
        content = {"prompt_string": "<__media__>Why?", "multimodal_data": [data]}
        (row,) = http.post("/embedding", json={"model": embedder, "content": content}).json()
        assert np.allclose(row["embedding"], vectors[2], atol=1e-6)
        reply = http.post("/v1/rerank", json={"model": reranker, "query": items[1], "documents": items}).json()
        assert {row["index"]: row["relevance_score"] for row in reply["results"]} == dict(enumerate(scores.tolist()))
        for wrong in [{"image": f"{running.url}/photo.png"}, {"image": str(file)}, [1, {"text": "a"}], [{}]]:
            assert http.post("/v1/embeddings", json={"model": embedder, "input": wrong}).status_code == 400
    printed = puna_command("run", embedder, "Why?", "--image", file, "--threads", 1)[0]
    assert np.allclose(json.loads(printed), vectors[2], atol=1e-6)
