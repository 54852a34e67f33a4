"""Tests marked `cluster` start Ray, which they do only in the isolation that benchmarks/isolation.py makes."""

import os
import secrets
import signal
from contextlib import suppress

import psutil
import pytest
from support.apart import require_isolation


def pytest_runtest_setup(item):
    if item.get_closest_marker("cluster"):
        require_isolation("-m cluster")


def _signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class Cluster:
    """Ray nodes on this machine. The head has no cores, so workers go to the two others."""

    def __init__(self):
        from ray import cluster_utils

        quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "health_check_failure_threshold": 5}
        head = {"num_cpus": 0, "include_dashboard": False, "_system_config": quick}
        self.ray = cluster_utils.Cluster(initialize_head=True, head_node_args=head)
        self.address = self.ray.address
        self._nodes = []
        self.add_a_node()
        self.add_a_node()

    def add_a_node(self):
        self._nodes.append(self.ray.add_node(num_cpus=1, memory=2 << 30))

    def lose_a_node(self):
        """Its workers stop at once. Left alone, they could finish their requests before they noticed."""
        node = self._nodes.pop(0)
        workers = psutil.Process(node.all_processes["raylet"][0].process.pid).children(recursive=True)
        _signal(workers, signal.SIGSTOP)
        self.ray.remove_node(node, allow_graceful=False)
        _signal(workers, signal.SIGKILL)

    def workers(self, kind):
        """The processes of this test run that are actors of a class."""
        found = []
        for process in psutil.Process().children(recursive=True):
            try:
                found += [process] * "".join(process.cmdline()[:1]).startswith(f"ray::{kind}")
            except psutil.Error:  # it has just ended
                continue
        return found


@pytest.fixture(scope="session")
def cluster(home):
    require_isolation("-m cluster")
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    started = Cluster()
    yield started
    import ray

    ray.shutdown()
    started.ray.shutdown()
