"""The parts of a cluster that need no Ray: resuming, routing, splitting and refusing."""

import queue
import socket
from importlib.util import find_spec
from itertools import count

import numpy as np
import pytest
from isolation import SETTINGS
from support.stepping import ids
from support.tiny import VARIANTS, build, long, tiny

import puna
from puna import gguf
from puna.api.requests import answer
from puna.cluster import local
from puna.cluster.failover import Resumable
from puna.cluster.routing import Destination, choose
from puna.cluster.stage_split import split
from puna.engine.messages import Encode, Rows, Score, TokenizedPrompt
from puna.models.trace import trace
from puna.nn.weights import TensorBinder
from puna.state.kv_cache import bytes_for, prefix_key

TOOL = {
    "name": "say",
    "parameters": {"properties": {"word": {"enum": ["a long word", "another"]}}, "required": ["word"]},
}
FREE = {"max_tokens": 25, "ignore_eos": True}


def events(engine, request):
    inbox = queue.SimpleQueue()
    handle = engine.submit(request, inbox.put)
    try:
        yield from iter(inbox.get, None)
    finally:
        handle.cancelled = True


def told(pieces):
    choices = [[piece for piece in pieces if piece.choice == choice] for choice in sorted({p.choice for p in pieces})]
    return [
        (
            "".join(piece.text for piece in own),
            [each for piece in own for each in (*piece.prompt, *piece.tokens)],
            [each for piece in own for each in piece.logprobs],
            [(p.finish_reason, p.stop_text, p.usage.completion_tokens) for p in own if p.usage],
        )
        for own in choices
    ]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", FREE | {"n": 3, "logprobs": 2, "presence_penalty": 1, "dry_multiplier": 1}),
        ("llama", FREE | {"mirostat": 2}),
        ("llama", {"regex": "([a-c]{3} forced é){3}[ab]{9} the end", "stop": ["é forced", " the e"]}),
        ("llama", {"tools": [TOOL], "tool_choice": "required", "max_tokens": 90}),
        ("qwen3next", FREE),
        ("t5", FREE),
        ("llada", FREE | {"block_length": 4}),
    ],
)
def test_a_request_that_moves_after_every_piece_gives_what_it_would_have(name, options, monkeypatch):
    seeds = count()
    monkeypatch.setattr("secrets.randbits", lambda bits: next(seeds))
    with puna.load(long(name).gguf if name == "llama" else tiny(name).gguf, threads=1, chat_template="chatml") as model:
        request = answer(model._runtime.prompts, "Hi", options, {}).request
        assert request.options.seed is None
        work = Resumable(request, diffusion=name == "llada")
        moved = []
        whole = list(events(model._runtime.engine, work.request))
        while piece := next(
            (new for event in events(model._runtime.engine, work.rest()) for new in work.fresh(event)), None
        ):
            moved.append(piece)
        assert len(moved) > 3 and told(moved) == told(whole)
        assert all(piece.usage.cached_tokens <= piece.usage.prompt_tokens for piece in moved if piece.usage)


def test_rows_that_come_again_are_dropped():
    rows = np.arange(9)
    scoring = Resumable(Score(TokenizedPrompt(ids(9)), start=1), False)
    chunks = [Rows(start, rows[start:end]) for start, end in [(1, 4), (1, 2), (2, 6), (6, 9)]]
    fresh = [(new.index, new.values.tolist()) for chunk in chunks for new in scoring.fresh(chunk)]
    assert fresh == [(1, [1, 2, 3]), (4, [4, 5]), (6, [6, 7, 8])]
    encoding = Resumable(Encode([[1], [2]], "mean"), False)
    assert [new.index for index in (1, 0, 1) for new in encoding.fresh(Rows(index, rows))] == [1, 0]


def test_a_conversation_stays_with_its_replica_until_that_is_overloaded():
    replicas = [Destination() for _ in range(3)]
    system = ids(40)

    def send(tokens):
        chosen = choose(replicas, prefix_key([], system + tokens))
        chosen.jobs += 1
        return replicas.index(chosen)

    talks = [ids(2000, seed) for seed in (1, 2, 3)]
    assert [send(talk) for talk in talks] == [0, 1, 2]
    assert [send(talk + ids(9)) for talk in reversed(talks)] == [2, 1, 0]
    assert [send(talks[1] + ids(9) + ids(50, seed)) for seed in range(10)] == [1] * 9 + [0]
    assert send(ids(5)) == 2


def test_layers_are_dealt_by_memory_and_no_stage_can_exceed_its_own():
    variant = VARIANTS["llama"]
    file = gguf.read(build(variant.but(num_hidden_layers=12, **variant.long)).gguf)
    model = trace(file.metadata, TensorBinder(file.tensors))
    unit = 120 << 20
    even, uneven = (split(model, None, [unit * share for share in shares]) for shares in ([1, 1], [1, 2, 1]))
    assert (even.cuts, uneven.cuts) == ([6], [2, 10])
    assert [plan.weights / even.whole.weights for plan in even.stages] == pytest.approx([0.5, 0.5], abs=0.01)
    assert split(model, None, [unit, unit, 99 * unit]).cuts == [1, 2]
    tight = split(model, None, [109 << 20] * 2)
    assert tight.whole.context < even.whole.context == 2048
    assert (
        bytes_for(model.layout, tight.whole.context, 512)
        <= tight.whole.cache_budget
        <= 2 * tight.stages[0].cache_budget
    )


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("llama", {"replicas": 2}, "need a cluster"),
        ("llama", {"cluster": "local", "replicas": 0}, "replicas"),
        ("llama", {"cluster": "local", "replicas": 10**6}, "up to 1024"),
        ("llama", {"cluster": "local", "stages": 3}, "has 2 layers"),
        ("llama", {"cluster": "local", "stages": 2, "device": "cuda"}, "run on the CPU"),
        ("bert", {"cluster": "local", "stages": 2}, "only a decoder"),
    ],
)
def test_what_cannot_work_is_refused_before_a_cluster_is_joined(name, settings, cause, monkeypatch):
    monkeypatch.setattr("puna.cluster.loading.join", pytest.fail)
    with pytest.raises(puna.PunaError, match=cause):
        puna.load(tiny(name).gguf, **settings)


def test_an_address_where_nothing_listens_is_refused_at_once(monkeypatch):
    if not find_spec("ray"):
        pytest.skip("without Ray, its absence is reported first")
    monkeypatch.setattr("puna.cluster.ray_init._joined", None)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        for address, cause in [(f"127.0.0.1:{ours.getsockname()[1]}", "no Ray cluster answers"), ("head", "HOST:PORT")]:
            with pytest.raises(puna.PunaError, match=cause):
                puna.load(tiny("llama").gguf, cluster=address)


def test_a_local_cluster_brings_its_own_settings_and_a_new_token():
    first = local.private_settings()
    second = local.private_settings()
    assert first.pop("RAY_AUTH_TOKEN") != second.pop("RAY_AUTH_TOKEN")
    assert first == SETTINGS | {"RAY_AUTH_MODE": "token"}
