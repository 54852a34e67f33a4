"""Real Ray processes: three nodes on this machine, and a private cluster."""

import asyncio
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import batches
from support.adapters import adapted
from support.command import puna_command
from support.serving import eventually, serving
from support.stepping import bits, ids
from support.tiny import long, tiny
from support.vision_models import vision_model

import puna
from puna.store import ModelSource

pytestmark = pytest.mark.cluster


def requests(length):
    """Options for replies of about so many tokens."""
    free = {"max_tokens": length, "ignore_eos": True}
    text = {"type": "string", "pattern": f"^[a-f]{{{length}}}$"}
    tool = {"name": "say", "parameters": {"properties": {"text": text}, "required": ["text"]}}
    return [
        free | {"seed": 1, "logprobs": 2, "n": 2, "repeat_penalty": 1.1, "dry_multiplier": 1},
        free | {"seed": 2, "mirostat": 2},
        {"seed": 3, "regex": f"([a-f]{{9}} and ){{{length // 10}}}THE END", "stop": "E EN"},
        {"seed": 4, "tools": [tool], "tool_choice": "required", "parallel_tool_calls": False},
    ]


def seen(pieces):
    """All that a client learns from a stream, but for the random ids of calls, which must each come once."""
    pieces = sorted(pieces, key=lambda piece: piece.choice)
    calls = [delta for piece in pieces for delta in piece.tool_calls]
    return (
        "".join(piece.text for piece in pieces),
        [token for piece in pieces for token in piece.tokens],
        [logprob for piece in pieces for logprob in piece.logprobs],
        ("".join(delta.arguments for delta in calls), sum(bool(delta.id) for delta in calls)),
        [(piece.finish_reason, piece.stop_text, piece.usage.completion_tokens) for piece in pieces if piece.usage],
    )


def streams_through(model, length, calamity=lambda: None):
    """What each of the `requests` gives, when something happens once all have begun."""

    async def run():
        streams = [model.achat_stream(f"number {i}", **options) for i, options in enumerate(requests(length))]
        firsts = await asyncio.gather(*map(anext, streams))
        calamity()
        return [seen([first, *[piece async for piece in rest]]) for first, rest in zip(firsts, streams)]

    return asyncio.run(run())


@pytest.fixture(scope="module")
def path():
    return long("llama").gguf


@pytest.fixture(scope="module")
def alone(path):
    with puna.load(path, threads=1) as model:
        yield model


def resumed(caplog):
    return sum(record.args[1] for record in caplog.records if "requests resume" in record.msg)


def killer_of_the_busiest(model):
    """One replica may have finished its share by the time that the other has begun."""
    import ray

    replicas = model._runtime.engine._replicas
    pids = {each: ray.get(each.connection.actor.__ray_call__.remote(lambda _: os.getpid())) for each in replicas}
    return lambda: psutil.Process(pids[max(replicas, key=lambda each: len(each.requests))]).kill()


def test_replicas_keep_conversations_and_outlive_a_worker(cluster, path, alone, caplog):
    with puna.load(path, cluster=cluster.address) as model:
        first, second = cluster.workers("Replica")
        assert first.ppid() != second.ppid()  # each has a node
        talks = [ids(700, seed) for seed in range(4)]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda talk: model.generate(talk, max_tokens=300, ignore_eos=True), talks))
        assert all(replica._tokens for replica in model._runtime.engine._replicas)
        assert all(model.generate(talk + ids(5), max_tokens=1).usage.cached_tokens >= 700 for talk in talks)

        assert streams_through(model, 1200, killer_of_the_busiest(model)) == streams_through(alone, 1200)
        assert resumed(caplog)
        eventually(lambda: len(model._runtime.engine._ready) == 2)
        for _ in model.stream(ids(5), n=64, ignore_eos=True):
            break
        eventually(lambda: not any(replica.jobs for replica in model._runtime.engine._replicas))
        with pytest.raises(puna.RequestError, match="no token can be picked"):
            model.generate("a", logit_bias=dict.fromkeys(range(model.tokenizer.size), -np.inf))
        with pytest.raises(puna.UnsupportedError, match="on a cluster"):
            model.save_state("unused", "a")
    eventually(lambda: not cluster.workers("Replica"))


def test_stages_outlive_a_worker_and_a_node(cluster, path, alone, caplog):
    undisturbed = streams_through(alone, 200)
    with puna.load(path, cluster=cluster.address, stages=2) as model:
        first, second = cluster.workers("PipelineStage")
        assert first.ppid() != second.ppid()
        assert streams_through(model, 200, second.kill) == undisturbed and resumed(caplog)
        caplog.clear()
        cluster.add_a_node()
        assert streams_through(model, 200, cluster.lose_a_node) == undisturbed and resumed(caplog)
    eventually(lambda: not cluster.workers("PipelineStage"))


@pytest.mark.parametrize("name", ["gemma3n", "qwen3next"])  # windows, shared keys and recurrent slots
def test_stages_give_the_bits_of_one_process_and_reuse_prefixes(cluster, name):
    options = {"max_tokens": 40, "seed": 1, "logprobs": 3, "ignore_eos": True, "logit_bias": {20: 30, 21: 30}}
    prompts = [ids(300)[:length] + ids(9, length) for length in (0, 100, 290, 300)]
    with (
        puna.load(long(name).gguf, threads=1) as one,
        puna.load(long(name).gguf, cluster=cluster.address, stages=2) as two,
        ThreadPoolExecutor(4) as pool,
    ):
        assert two.logits(ids(300)).tobytes() == one.logits(ids(300)).tobytes()
        replies = list(pool.map(lambda prompt: two.generate(prompt, n=2, **options), prompts))
        assert list(map(bits, replies)) == [bits(one.generate(prompt, n=2, **options)) for prompt in prompts]
        again = two.generate(prompts[-1], n=2, **options)
        assert again.usage.cached_tokens == 308 and bits(again) == bits(replies[-1])


@pytest.mark.parametrize("name", ["gemma3", "qwen3vl"])  # spans, and rows that join several layers
def test_images_reach_the_stages(cluster, name):
    model = vision_model(name)
    with (
        puna.load(model.gguf, threads=1) as one,
        puna.load(model.gguf, cluster=cluster.address, stages=2) as two,
    ):
        assert np.array_equal(*(each.logits(model.prompt, images=model.images) for each in (one, two)))


def test_each_request_has_its_own_adapter_scales_in_every_stage(cluster):
    lora = adapted(tiny("llama"))
    with (
        puna.load(tiny("llama").gguf, adapters=lora.gguf, threads=1) as one,
        puna.load(tiny("llama").gguf, adapters=lora.gguf, cluster=cluster.address, stages=2) as two,
    ):
        logits = [
            [each.with_adapters({0: scale}).logits(ids(40)).tobytes() for scale in (0, 0.5)] for each in (one, two)
        ]
    assert logits[0] == logits[1] and len(set(logits[0])) == 2


def test_a_node_without_the_file_and_a_wrong_token_are_named(cluster, path, tmp_path, monkeypatch):
    shutil.copy(path, tmp_path / "copy.gguf")
    with monkeypatch.context() as patch, pytest.raises(puna.ModelNotFoundError, match=r"node 127\.0\.0\.1 lacks"):
        patch.chdir(tmp_path)  # so that this path leads to the file here, and not on the nodes
        puna.load(ModelSource(path=Path("/proc/self/cwd/copy.gguf")), cluster=cluster.address)
    monkeypatch.setenv("RAY_AUTH_TOKEN", "0" * 64)
    assert "set RAY_AUTH_TOKEN" in puna_command("run", path, "Hi", "--cluster", cluster.address, status=1)[1]


def test_a_batch_with_ray_data_outlives_a_worker(cluster, path, alone, tmp_path):
    lines = [batches.chat(i, max_tokens=60) for i in range(600)]
    output = tmp_path / "out"
    arguments = "-o", output, "--model", path, "--cluster", cluster.address
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(puna_command, "batch", batches.write(tmp_path / "in", lines), *arguments)
        eventually(lambda: job.done() or (output.exists() and output.stat().st_size))
        cluster.workers("MapWorker")[0].kill()
        assert "600 results: 0 are errors" in job.result()[1]
    replies = batches.texts(output)
    assert len(replies) == 600 and batches.expected(alone, lines[::20]).items() <= replies.items()


def test_a_local_cluster_is_private_and_ends_with_its_server(path, alone):
    with serving(path, "--cluster", "local", "--replicas", 2, "--threads", 1) as server:
        line = batches.chat(1, str(path))
        reply = server.http.client.post(line["url"], json=line["body"]).json()
        assert [reply["choices"][0]["message"]["content"]] == list(batches.expected(alone, [line]).values())
        family = server.process.children(recursive=True)
        listening = {each.laddr.ip for p in family for each in p.net_connections() if each.status == "LISTEN"}
        assert listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        (settings,) = [process.environ() for process in family if process.name() == "gcs_server"]
        assert settings["RAY_AUTH_MODE"] == "token" and settings["RAY_AUTH_TOKEN"] != os.environ.get("RAY_AUTH_TOKEN")
        home = Path(settings["HOME"])
        assert home != Path.home() and (home / "ray_bootstrap_config.yaml").exists()
    eventually(lambda: not home.exists() and not psutil.wait_procs(family, 0)[1])
    # The kernel counts every attempt to reach an address other than loopback.
    names, counts = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    assert counts[names.index("OutNoRoutes")] == "0"
