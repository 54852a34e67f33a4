"""Multi-token-prediction heads. transformers has no class for one, so it is put together from a model's layers."""

import copy
from functools import cache

import numpy as np
import pytest
import safetensors.torch
import torch
from support import relative_error
from support.blobs import Blob
from support.edits import loaded_with
from support.stepping import Stepper, assert_no_leak, bits, ids
from support.tiny import VARIANTS, build, tiny

import puna
from puna.gguf import read
from puna.state import saved as saved_states

NAMES = ["deepseek2", "glm4moe", "qwen3next", "qwen35", "qwen35moe"]
# Where each maker saves the head's layer, projection and three norms.
_QWEN = ["mtp.layers.0", "mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
_DEEPSEEK = [f"model.layers.2{part}" for part in ("", ".eh_proj", ".enorm", ".hnorm", ".shared_head.norm")]


def saved(model):
    return safetensors.torch.load_file(model.folder / "model.safetensors")


@cache
def with_head(name):
    """A model whose head has the weights of its last layer, and the head's other parts as PyTorch modules."""
    model = build(VARIANTS[name])
    random = torch.Generator().manual_seed(0)
    layer, projection, *norms = _QWEN if name.startswith("qwen") else _DEEPSEEK
    tensors = saved(model)
    last = f"model.layers.{model.model.config.num_hidden_layers - 1}."
    tensors |= {key.replace(last, f"{layer}."): x.clone() for key, x in tensors.items() if key.startswith(last)}
    parts = [torch.nn.Linear(128, 64, bias=False), *(copy.deepcopy(model.model.model.norm) for _ in norms)]
    parts[0].weight.data.zero_()
    for key, part in zip([projection, *norms], parts):
        part.weight.data += torch.randn(part.weight.shape, generator=random) / (11 if key == projection else 3)
        tensors[f"{key}.weight"] = part.weight.data
    if name == "glm4moe":  # it has tables of its own
        for key in ("embed_tokens", "shared_head.head"):
            tensors[f"{layer}.{key}.weight"] = torch.randn((512, 64), generator=random) / 8
    safetensors.torch.save_file(tensors, model.folder / "model.safetensors")
    return model, parts


@torch.no_grad()
def head_output(name, states, tokens, sign=1):
    """The head's own states and its logits."""
    model, (projection, token_norm, state_norm, last_norm) = with_head(name)
    body = model.model.model
    tensors = saved(model)
    table = tensors.get("model.layers.2.embed_tokens.weight", body.embed_tokens.weight)
    x = sign * projection(torch.cat([token_norm(table[tokens]), state_norm(states)], -1))[None]
    positions = torch.arange(len(tokens))[None]
    angles = body.rotary_emb(x, positions.expand(3, 1, -1) if name.startswith("qwen35") else positions)
    mask = torch.full((1, 1, len(tokens), len(tokens)), -torch.inf).triu(1)
    x = last_norm(body.layers[-1](x, position_embeddings=angles, attention_mask=mask))[0]
    return x, x @ tensors.get("model.layers.2.shared_head.head.weight", model.model.lm_head.weight).T


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("name", NAMES)
def test_the_heads_logits_are_those_of_transformers_layers(name, device):
    model, _ = with_head(name)
    stepper = Stepper(model.gguf, speculate=True, device=device)
    seen = []
    drafter = stepper.scheduler._speculator._drafter
    run = drafter._runner.run
    drafter._runner.run = lambda runs: seen.append(run(runs).values[: len(runs[0].outputs)].copy())
    stepper.submit(ids(100), temperature=0)
    stepper.runner.step_tokens = 70  # so that the head reads some of the prompt early
    for _ in range(2):
        stepper.scheduler.step()
    (job,) = stepper.scheduler.running
    draft = stepper.draft(job, 3)

    with torch.no_grad():
        states = model.model.model(torch.tensor([job.tokens[:-1]])).last_hidden_state[0]
    assert [len(rows) for rows in seen] == [0, 1, 1, 1]
    for i, logits in enumerate(seen[1:]):
        own, expected = head_output(name, states, job.tokens[1:] + draft[:i])
        assert relative_error(logits, expected[-1:].numpy()) < 1e-3 and draft[i] == logits.argmax()
        states = torch.cat([states, own[-1:]])


def first_logits_of_head(path, draft=None):
    stepper = Stepper(path, draft, speculate=True, device="reference")
    seen = []
    drafter = stepper.scheduler._speculator._drafter
    run = drafter._runner.run
    drafter._runner.run = lambda runs: seen.append(run(runs).values[:1].copy())
    stepper.submit(ids(20), temperature=0)
    stepper.scheduler.step()
    (job,) = stepper.scheduler.running
    stepper.draft(job, 1)
    return job.tokens, seen[-1]


def split_experts(blob, layer, prefix):
    for name in [name for name in blob.tensors if name.startswith(layer) and "_exps." in name]:
        for i, expert in enumerate(blob.tensors.pop(name)):
            blob.tensors[f"{prefix}.experts.{i}.{name.split('_')[1]}_proj.weight"] = expert


@pytest.mark.parametrize("name", ["qwen35", "qwen35moe"])
def test_a_qwen_head_drafts_under_ollamas_names(name, tmp_path):
    path = with_head(name)[0].gguf
    blob = Blob.of(path)
    blob.tensors.update({key: x - 1 for key, x in blob.tensors.items() if "blk.2." in key and "norm" in key})
    split_experts(blob, "blk.2.", "mtp.layers.0.mlp")
    own = ["nextn.eh_proj", "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"]
    blob.rename({f"blk.2.{ours}": theirs for ours, theirs in zip(own, _QWEN[1:])} | {"blk.2": _QWEN[0]})
    blob.drop("nextn_predict_layers")
    blob.keys["block_count"] = 2
    assert relative_error(first_logits_of_head(blob.write(tmp_path, name))[1], first_logits_of_head(path)[1]) < 1e-3


@cache
def nemotron_with_head():
    """The head has the weights of the model's attention and of its experts. Also gives its other parts."""
    model = build(VARIANTS["nemotron_h_moe-latent"])
    random = torch.Generator().manual_seed(0)
    tensors = saved(model)
    for own, main in enumerate([".layers.2.", ".layers.1."]):
        tensors |= {f"mtp.layers.{own}.{key.split(main)[1]}": x.clone() for key, x in tensors.items() if main in key}
    parts = {key: 1 + torch.randn(64, generator=random) / 3 for key in ("0.enorm", "0.hnorm", "1.final_layernorm")}
    parts["0.eh_proj"] = torch.randn((64, 128), generator=random) / 11
    tensors |= {f"mtp.layers.{key}.weight": x for key, x in parts.items()}
    safetensors.torch.save_file(tensors, model.folder / "model.safetensors")
    return model, parts


@torch.no_grad()
def test_nemotrons_head_is_a_layer_of_attention_and_a_layer_of_experts():
    model, parts = nemotron_with_head()
    (tokens, logits) = first_logits_of_head(model.gguf)
    body = model.model.model

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, [64], parts[name], 1e-5)

    states = body(torch.tensor([tokens[:-1]])).last_hidden_state
    x = torch.cat([norm(body.embeddings(torch.tensor([tokens[1:]])), "0.enorm"), norm(states, "0.hnorm")], -1)
    mask = torch.full((1, 1, 20, 20), -torch.inf).triu(1)
    x = body.layers[1](body.layers[2](x @ parts["0.eh_proj"].T, attention_mask=mask))
    assert relative_error(logits, model.model.lm_head(norm(x, "1.final_layernorm"))[0, -1:].numpy()) < 1e-3


def test_nemotrons_head_drafts_under_ollamas_names(tmp_path):
    path = nemotron_with_head()[0].gguf
    blob = Blob.of(path)
    split_experts(blob, "blk.3.", "mtp.layers.1.mixer")
    names = {
        "blk.3.post_attention_norm": "mtp.layers.1.attn_norm",
        "blk.3.nextn.shared_head_norm": "mtp.layers.1.final_layernorm",
        r"blk.3.(nextn\.|(?=attn))": "mtp.layers.0.",
        "blk.3.": "mtp.layers.1.",
    }
    blob.rename(names | {"latent_down": "latent_in", "latent_up": "latent_out"})
    blob.drop("nextn_predict_layers")
    blob.keys.update({key: blob.keys[key][:3] for key in ("attention.head_count_kv", "feed_forward_length")})
    blob.keys["block_count"] = 3
    theirs = blob.write(tmp_path, "nemotron_h_moe")
    np.testing.assert_array_equal(first_logits_of_head(theirs)[1], first_logits_of_head(path)[1])


def test_a_head_in_a_file_of_its_own_drafts(tmp_path):
    path = with_head("qwen35")[0].gguf
    blob = Blob.of(path)
    for name in [name for name in blob.tensors if name.startswith(("blk.0.", "blk.1."))]:
        del blob.tensors[name]
    head = blob.write(tmp_path, "qwen35")
    np.testing.assert_array_equal(first_logits_of_head(tiny("qwen35").gguf, head)[1], first_logits_of_head(path)[1])
    with pytest.raises(puna.RequestError, match="head of another model"):
        puna.load(tiny("llama").gguf, draft=head)


def test_a_saved_state_does_not_depend_on_a_head_in_a_file_of_its_own(tmp_path, monkeypatch):
    blob = Blob.of(with_head("qwen35")[0].gguf)
    for name in [name for name in blob.tensors if name.startswith(("blk.0.", "blk.1."))]:
        del blob.tensors[name]
    path = tiny("qwen35").gguf
    with puna.load(path) as alone, puna.load(path, draft=blob.write(tmp_path, "qwen35")) as drafted:
        for saving, loading in [(alone, drafted), (drafted, alone)]:
            saving.save_state(tmp_path / "state", ids(20))
            assert loading.load_state(tmp_path / "state").prompt_tokens == 19

        origin = drafted._runtime.state_origin()
        assert origin.model != origin.model_with_draft()
        with monkeypatch.context() as released:
            released.setattr(saved_states, "VERSION", "1")
            released.setattr(drafted._runtime, "state_origin", lambda: origin._replace(model=origin.model_with_draft()))
            drafted.save_state(tmp_path / "state", ids(20))
        assert drafted.load_state(tmp_path / "state").prompt_tokens == 19


@cache
def with_two_heads():
    """The second is the first with the sign of its projection turned."""
    model = build(VARIANTS["deepseek2"])
    tensors = saved(with_head("deepseek2")[0])
    tensors |= {key.replace("layers.2.", "layers.3."): x.clone() for key, x in tensors.items() if "layers.2." in key}
    tensors["model.layers.3.eh_proj.weight"] *= -1
    safetensors.torch.save_file(tensors, model.folder / "model.safetensors")
    return model.gguf


def test_each_head_drafts_a_token_and_the_last_drafts_the_rest():
    stepper = Stepper(with_two_heads(), speculate=True)
    stepper.submit(ids(100), temperature=0)
    stepper.scheduler.step()
    (job,) = stepper.scheduler.running
    drafter = stepper.scheduler._speculator._drafter
    seen = []
    run = drafter._later[0]._runner.run
    drafter._later[0]._runner.run = lambda runs: seen.append(run(runs).values[:1].copy())
    draft = stepper.draft(job, 3)

    with torch.no_grad():
        states = with_head("deepseek2")[0].model.model(torch.tensor([job.tokens[:-1]])).last_hidden_state[0]
    for i, sign in enumerate([1, -1, -1]):
        own, expected = head_output("deepseek2", states, job.tokens[1:] + draft[:i], sign)
        assert draft[i] == expected[-1].argmax()
        assert not i or relative_error(seen[i - 3], expected[-1:].numpy()) < 1e-3
        states = torch.cat([states, own[-1:]])


@pytest.mark.parametrize("name", [*NAMES, "nemotron_h_moe-latent", "two heads"])
def test_a_head_changes_no_bit(name):
    others = {"nemotron_h_moe-latent": lambda: nemotron_with_head()[0].gguf, "two heads": with_two_heads}
    path = others[name]() if name in others else with_head(name)[0].gguf
    plain = Stepper(tiny("deepseek2" if name == "two heads" else name).gguf)
    busy = Stepper(path, speculate=True, room=2)
    prompts = [ids(length, seed=length) for length in (1, 20, 140, 200, 230)]
    expected = [bits(plain.generate(prompt, max_tokens=30)) for prompt in prompts]
    for _ in ("read", "from the cache"):
        calls = [busy.submit(prompt, max_tokens=30) for prompt in prompts]
        busy.finish()
        assert [bits(call.reply) for call in calls] == expected
    assert busy.tokens_drafted
    drafter = busy.scheduler._speculator._drafter
    for head in [drafter, *drafter._later]:
        assert_no_leak(head._runner.kv_cache)


@cache
def with_right_head():
    """No layer adds anything, so logits follow from the last token alone, and a head that passes it on is right."""
    model = build(VARIANTS["glm4moe"])
    tensors = saved(with_head("glm4moe")[0])
    for key, values in tensors.items():
        if ".o_proj." in key or ".down_proj" in key:
            values.zero_()
    tensors["model.layers.2.eh_proj.weight"] = torch.eye(64, 128)
    tensors["model.layers.2.enorm.weight"] = torch.ones(64)
    for own, main in {"embed_tokens": "model.embed_tokens", "shared_head.norm": "model.norm"}.items():
        tensors[f"model.layers.2.{own}.weight"] = tensors[f"{main}.weight"].clone()
    del tensors["model.layers.2.shared_head.head.weight"]
    safetensors.torch.save_file(tensors, model.folder / "model.safetensors")
    return model.gguf


def test_the_drafts_of_a_head_that_is_right_are_kept():
    plain = Stepper(with_right_head())
    drafting = Stepper(with_right_head(), speculate=True)
    options = {"max_tokens": 100, "temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
    expected = plain.generate(ids(5), **options)
    reply = drafting.generate(ids(5), **options)
    assert bits(reply) == bits(expected) and len(set(reply.tokens)) > 70  # so repetition cannot explain the drafts
    assert reply.usage.drafted_tokens > 70 and len(drafting.steps) < 30


def test_the_head_is_loaded_only_for_speculation_without_a_draft_model():
    path = with_head("qwen35")[0].gguf
    headless = tiny("qwen35").gguf
    file = read(path)
    assert (file.metadata["qwen35.block_count"], file.metadata["qwen35.nextn_predict_layers"]) == (3, 1)
    with puna.load(path, speculate=False) as off:
        assert off.plan.weights == puna.fit(headless).weights < puna.fit(path).weights
    assert puna.fit(path, draft=headless).weights == 2 * off.plan.weights


@pytest.mark.parametrize("part", ["hnorm", "surplus"])
def test_a_damaged_head_is_left_out_with_a_warning(part, caplog):
    path = with_head("qwen35")[0].gguf
    with loaded_with(path, tensors={f"blk.2.nextn.{part}.weight": np.ones(3)}) as model:
        assert "drafting head is not used" in caplog.text and part in caplog.text
        assert model.generate(ids(5), max_tokens=3, ignore_eos=True).finish_reason == "length"
