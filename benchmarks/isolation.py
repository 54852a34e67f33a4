"""Run a command where it can reach nothing: python benchmarks/isolation.py COMMAND...

Left alone, Ray asks cloud metadata addresses where it runs and listens on the machine's outward address, and client
libraries fetch price lists and send traces. Here they have a network with only loopback, a home of their own, and the
settings that turn all that off. The Hugging Face cache stays the user's. The command also gets its own process numbers,
so whatever it started ends with it. This needs Linux, with user namespaces.
"""

import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_OFFLINE = {
    "HF_HUB_CACHE": HF_HUB_CACHE,
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
}
_UNSHARE = ["unshare", "--user", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
_HOME_PREFIX = "puna-apart-"
_BOOTSTRAP = "ray_bootstrap_config.yaml"
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1


def isolated() -> bool:
    return (
        [name for _, name in socket.if_nameindex()] == ["lo"]
        and SETTINGS.items() <= os.environ.items()
        and Path.home().name.startswith(_HOME_PREFIX)
        and (Path.home() / _BOOTSTRAP).exists()
    )


def run(command: list[str]) -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # which kills the command and removes its home
    with tempfile.TemporaryDirectory(prefix=_HOME_PREFIX) as home:
        Path(home, _BOOTSTRAP).write_text("{}\n")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        environment = inherited | SETTINGS | _OFFLINE | {"HOME": home, "RAY_TMPDIR": home}
        environment["RAY_USAGE_STATS_REPORT_URL"] = ""  # or a head would try to report that its statistics are off
        environment["RAY_worker_niceness"] = "0"  # or any other busy process would starve the workers
        return subprocess.run([*_UNSHARE, sys.executable, __file__, "--inside", *command], env=environment).returncode


def _be_first_process(command: list[str]) -> int:
    """Bring loopback up, and collect orphans until the command ends."""
    if not isolated():
        sys.exit("the new namespace has more than loopback, so nothing is run in it")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    child = os.posix_spawnp(command[0], command, os.environ)
    while (ended := os.wait())[0] != child:
        pass
    return os.waitstatus_to_exitcode(ended[1])


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            sys.exit(__doc__)
        case ["--inside", *command]:
            sys.exit(_be_first_process(command))
        case command:
            sys.exit(run(command))
