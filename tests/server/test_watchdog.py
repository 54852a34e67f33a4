"""A hung process is told from a slow one, by made-up checks and so without a clock."""

import pytest

from puna.server.messages import ModelInfo, WorkerStatus
from puna.server.pool.watchdog import HUNG_CHECKS, Watchdog


def checks_until_hung(status, work, checks=2000, loaded=True, **more):
    """`status` and `work` give what each check finds."""
    watchdog = Watchdog()
    if loaded:
        watchdog.set_limits(ModelInfo(**{"size": 300 << 20, "context": 1, "wanted_context": 1, "mapped": False} | more))
    for check in range(checks):
        watchdog.check(status(check), work(check))
        if watchdog.hung:
            return check
    return None


def stuck(check):
    return WorkerStatus(busy=True, steps=7, overhead=check / 100)


@pytest.mark.parametrize("more", [{}, {"loaded": False}, {"mapped": True}, {"on_gpus": 1}])
def test_a_stopped_process_is_hung(more):
    assert checks_until_hung(lambda check: None, lambda check: 5, **more) == HUNG_CHECKS


def test_a_blocked_engine_is_hung_though_its_process_answers():
    assert checks_until_hung(stuck, lambda check: 5 + check / 100) == HUNG_CHECKS


@pytest.mark.parametrize("status", [stuck, lambda check: None])
def test_a_step_that_keeps_working_has_time_in_proportion_to_its_model(status):
    assert 400 < checks_until_hung(status, float) < 500
    assert checks_until_hung(status, float, size=40 << 30) is None


@pytest.mark.parametrize(
    ("status", "work", "more"),
    [
        (lambda check: None, lambda check: check / 50, {"loaded": False}),  # a load that keeps the interpreter's lock
        (lambda check: WorkerStatus(), lambda check: 0, {"loaded": False}),  # a load that waits for its disk
        (lambda check: WorkerStatus(busy=True, steps=check // 300), lambda check: check / 50, {}),  # a busy machine
        (lambda check: WorkerStatus(busy=True, steps=check // 300), lambda check: 0, {"on_gpus": 1}),
        (lambda check: WorkerStatus(busy=True, steps=check // 300), lambda check: 0, {"mapped": True}),
        (lambda check: WorkerStatus(busy=True, steps=check) if check % 15 == 0 else None, lambda check: 0, {}),
    ],
)
def test_a_slow_process_is_left_alone(status, work, more):
    assert checks_until_hung(status, work, **more) is None
