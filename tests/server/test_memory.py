"""The one budget of memory, and the places in the queue. No process is needed for their logic."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from puna.server import admission, bodies, memory
from puna.server.admission import AdmissionControl, ClientState
from puna.server.errors import BusyError, SlowError, TooLargeError
from puna.server.memory import OWN_BYTES, Lease, MemoryBudget, ModelAccount, cache_limits

MIB = 1 << 20
sizes = st.integers(0, 1000)


@settings(derandomize=True, deadline=None)
@given(st.integers(-100, 3000), st.lists(st.tuples(sizes, st.lists(sizes, max_size=4), sizes), min_size=2, max_size=4))
def test_caches_share_their_room_and_the_oldest_request_can_finish(room, stated):
    accounts = [
        ModelAccount(
            0, None, most=most, used=min(used, most), needs=[min(need, most) for need in needs], busy_since=age
        )
        for age, (most, needs, used) in enumerate(stated)
    ]
    limits = cache_limits(room, accounts[::-1])
    assert all(0 <= limits[account] <= account.most for account in accounts)
    assert sum(limits.values()) == min(max(0, room), sum(account.most for account in accounts))
    assert limits[accounts[0]] >= accounts[0].least or accounts[0].least > room
    if sum(account.live for account in accounts) <= room:
        assert all(limits[account] >= account.live for account in accounts)


class Models:
    """Stand-ins for processes, which resize their caches only when the test says so."""

    def __init__(self, total):
        self.budget = MemoryBudget(OWN_BYTES + total * MIB)
        self.asked = {}

    def load(self, fixed, most):
        account = ModelAccount(fixed * MIB, lambda size: self.asked.__setitem__(account, size), most * MIB)
        self.budget.accounts.append(account)
        self.budget.rebalance()
        return account

    def obey(self):
        while self.asked:
            self.budget.resized(*self.asked.popitem())
            assert self.budget.planned + sum(t.limit for t in self.budget.accounts) <= self.budget.total


async def turns():
    for _ in range(5):
        await asyncio.sleep(0)


def test_a_cache_grows_only_into_what_another_has_given_up():
    models = Models(1000)
    first = models.load(200, 700)
    models.obey()
    second = models.load(200, 700)
    assert (first.limit, second.limit, models.asked) == (700 * MIB, 0, {first: 250 * MIB})
    models.obey()
    assert first.limit == second.limit == 250 * MIB
    models.budget.leave(second)
    models.obey()
    assert first.limit == 700 * MIB


def test_memory_that_was_not_planned_comes_out_of_the_caches():
    models = Models(1000)
    account = models.load(200, 700)
    models.budget.unplanned = 300 * MIB
    models.obey()
    assert 400 * MIB < account.limit <= 500 * MIB


def test_many_requests_make_memory_short_but_the_choices_of_one_do_not():
    budget = MemoryBudget(OWN_BYTES + 300 * MIB)
    account = ModelAccount(200 * MIB, lambda size: None, most=1000 * MIB, needs=[10 * MIB] * 64, requests=1)
    budget.accounts.append(account)
    assert not budget.short
    account.requests = 11
    assert budget.short


def test_a_request_takes_idle_cache_but_not_that_of_running_sequences(monkeypatch):
    async def run():
        models = Models(1000)
        account = models.load(200, 700)
        models.obey()
        account.used = 600 * MIB
        account.needs = [150 * MIB] * 2
        lease = Lease(models.budget)
        holding = asyncio.create_task(lease.hold("body", 400 * MIB))
        await turns()
        assert not holding.done()
        models.obey()
        await holding
        with pytest.raises(TooLargeError, match=r"900 MiB .* 800 MiB"):
            await lease.hold("work", 500 * MIB)
        monkeypatch.setattr(memory, "PATIENCE", 0.25)
        refused = asyncio.create_task(Lease(models.budget).hold("body", 200 * MIB))
        await turns()
        models.obey()
        with pytest.raises(BusyError, match="--memory"):
            await refused
        assert account.limit == 300 * MIB
        lease.release()
        models.budget.rebalance()
        models.obey()
        assert (models.budget.leased, account.limit) == (0, 700 * MIB)

    asyncio.run(run())


def test_small_requests_go_first_and_those_that_leave_take_nothing():
    async def run():
        budget = MemoryBudget(OWN_BYTES + 200)
        await (first := Lease(budget)).hold("body", 100)
        large, small, leaving = (asyncio.create_task(Lease(budget).hold("body", size)) for size in (95, 10, 5))
        await turns()
        first.release()
        leaving.cancel()
        await turns()
        assert (large.done(), small.done(), budget.leased) == (False, True, 10)
        large.cancel()

    asyncio.run(run())


async def upload(client, length, *pieces):
    """It sends these pieces, and then nothing."""

    async def stream():
        for piece in pieces:
            yield piece
        await asyncio.Event().wait()

    try:
        return await bodies.receive(SimpleNamespace(headers={"content-length": length}, stream=stream), client)
    finally:
        client.leave()
        client.lease.release()


@pytest.mark.parametrize("lacks", ["place", "memory"])
def test_the_slowest_upload_makes_way(lacks, monkeypatch):
    async def run():
        queue = AdmissionControl(2 if lacks == "place" else 9)
        budget = MemoryBudget(OWN_BYTES + 32 * MIB)
        slow = [asyncio.create_task(upload(ClientState(queue, budget), MIB, b"{")) for _ in range(2)]
        await turns()
        assert (len(queue.admitted), budget.leased) == (2, 16 * MIB)
        monkeypatch.setattr(admission, f"_LAG_FOR_{lacks.upper()}", 0)
        assert len(await upload(ClientState(queue, budget), 20_000, bytes(20_000), b"")) == 20_000
        with pytest.raises(BusyError, match="make way"):
            await slow[0]
        assert not slow[1].done() and (len(queue.admitted), budget.leased) == (1, 8 * MIB)

    asyncio.run(run())


def test_a_full_queue_refuses_a_large_body_before_reading_it():
    queue = AdmissionControl(1)
    budget = MemoryBudget(1 << 30)
    ClientState(queue, budget).admit()
    with pytest.raises(BusyError, match="busy with 1 "):
        asyncio.run(upload(ClientState(queue, budget), MIB))


@pytest.mark.parametrize("length", [10, MIB])
def test_an_upload_has_a_deadline(length, monkeypatch):
    monkeypatch.setattr(admission, "SILENCE", 0.01)
    with pytest.raises(SlowError, match="stalled"):
        asyncio.run(upload(ClientState(AdmissionControl(1), MemoryBudget(1 << 30)), length, b"{"))


def objects(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(objects, value.values()))
    return 1 + sum(map(objects, value)) if isinstance(value, list) else isinstance(value, str)


texts = st.text('\\"[{,a😀', max_size=6)
values = st.recursive(texts | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(texts, inner))


@settings(derandomize=True, deadline=None)
@given(values, st.integers(1, 9), st.sampled_from(["utf-8", "utf-16"]))
def test_values_are_counted_whatever_the_texts_hold(value, slice_, encoding):
    body = json.dumps([value], ensure_ascii=False).encode(encoding)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bodies, "_SLICE", slice_)
        patch.setattr(bodies, "MAX_OBJECTS", objects([value]))
        bodies.parsing_cost(body)
        patch.setattr(bodies, "MAX_OBJECTS", objects([value]) - 1)
        with pytest.raises(TooLargeError):
            bodies.parsing_cost(body)
