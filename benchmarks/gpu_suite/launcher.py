"""Unpacks a pack into a temporary folder, and runs gpu.py there. It needs only the standard library."""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path


def unpack(pack, folder):
    """A wheel is installed by unzipping it. Those that were packed come before the machine's own packages."""
    with zipfile.ZipFile(pack) as archive:
        archive.extractall(folder)
    for wheel in (folder / "wheels").iterdir():
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder / "site")
    return [str(folder / "src"), str(folder / "site")]


def main():
    with tempfile.TemporaryDirectory(prefix="puna-gpu-") as folder:
        paths = [*unpack(sys.argv[0], Path(folder)), os.environ.get("PYTHONPATH")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or each part's process would compile all that it imports
        command = [sys.executable, Path(folder, "benchmarks", "gpu.py"), *sys.argv[1:]]
        return subprocess.run(command, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
