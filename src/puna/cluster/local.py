"""A private Ray cluster on this machine. It has a process of its own, and lasts until the one that started it ends."""

import atexit
import logging
import os
import secrets
import shutil
import site
import subprocess
import sys
import tempfile
from pathlib import Path

from puna.errors import ResourceError
from puna.files import home

_OBJECT_STORE = 512 << 20  # Ray would set aside 30% of the memory
_SHORT_TEMPORARY = None if sys.platform == "win32" else "/tmp"  # the path of a socket holds about 100 bytes


def private_settings() -> dict[str, str]:
    """For the cluster and for whoever joins it, who must have them before importing Ray."""
    return {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this is what keeps Ray on loopback
    }


def private_home() -> dict[str, str]:
    """Ray queries cloud metadata addresses, even with statistics off, unless its home has this file."""
    folder = tempfile.mkdtemp(prefix="puna-", dir=_SHORT_TEMPORARY)
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}\n")
    staying = {"PUNA_HOME": str(home().absolute()), "PYTHONUSERBASE": site.getuserbase()}
    return staying | dict.fromkeys(["HOME", "USERPROFILE", "RAY_TMPDIR"], folder)


def start() -> str:
    """Returns the cluster's address."""
    if "ray" in sys.modules:
        raise ResourceError("Ray was imported before puna could make it private; call ray.init, and use cluster='auto'")
    os.environ.update(private_settings())
    environment = os.environ | private_home()
    pipe = subprocess.PIPE
    command = [sys.executable, "-P", "-m", __name__, environment["HOME"]]
    # In a session of its own, so that Ctrl-C lets requests finish.
    keeper = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment, start_new_session=True)
    atexit.register(keeper.communicate)  # it ends the cluster when its input closes, as it also does if we are killed
    assert keeper.stdout
    if not (address := keeper.stdout.readline().strip()):
        raise ResourceError(f"the local Ray cluster did not start (status {keeper.wait()}); see its message above")
    return address


def _keep(folder: str) -> None:
    output = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever Ray prints must not reach the pipe
    import ray

    try:
        ray.init(
            "local",
            include_dashboard=False,
            _system_config={"worker_niceness": 0},  # or any other busy process would starve the workers
            resources={"TPU": 0},  # Ray would ask a metadata address about any that it found
            object_store_memory=_OBJECT_STORE,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
        print(ray.get_runtime_context().gcs_address, file=output, flush=True)
        sys.stdin.read()
    finally:
        ray.shutdown(wait_for_processes=True)
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _keep(sys.argv[1])
