"""Packs gpu.py, this checkout and a few wheels into one file, for a Linux machine that has PyTorch but no network.

There, `python puna-gpu.pyz` takes the arguments of gpu.py. See docs/gpu.md.
"""

import re
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

import click

ROOT = Path(__file__).parents[1]
LIMIT = 64 << 20  # bytes
_FOLDERS = ("src", "benchmarks", "tests/support")
# What the benchmark needs beyond PyTorch, transformers and their own dependencies. That llvmlite fills most of a pack.
_WHEELS = {"cuda": ["click", "gguf", "llvmlite", "ml_dtypes", "msgspec", "platformdirs", "psutil"]}
_WHEELS["webgpu"] = [*_WHEELS["cuda"], "cffi", "pycparser", "rendercanvas", "wgpu"]
_GLIBC_MINORS = range(17, 35)  # pip matches each exactly


def requirements(names):
    """Each with the versions that pyproject.toml allows."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    declared = project["dependencies"] + project["optional-dependencies"]["webgpu"]
    by_name = {re.match(r"[\w-]+", requirement)[0]: requirement for requirement in declared}
    return [by_name.get(name, name) for name in names]


def download(names, python, machine, folder):
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC_MINORS)]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", folder]
    command += [f"--python-version={python}", *(f"--platform={tag}_{machine}" for tag in tags)]
    if subprocess.run([*command, *requirements(names)]).returncode:
        raise click.ClickException("pip could not download the wheels")
    return sorted(folder.iterdir())


def write_pack(path, wheels):
    files = [file for folder in _FOLDERS for file in sorted((ROOT / folder).rglob("*")) if file.is_file()]
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as pack:
        pack.write(ROOT / "benchmarks/gpu_suite/launcher.py", "__main__.py")
        for file in files:
            if file.suffix not in (".pyc", ".gguf"):
                pack.write(file, file.relative_to(ROOT))
        for wheel in wheels:
            pack.write(wheel, f"wheels/{wheel.name}", zipfile.ZIP_STORED)
    if (size := path.stat().st_size) > LIMIT:
        path.unlink()
        raise click.ClickException(f"the pack would take {size / 2**20:.1f} MiB, which is more than {LIMIT >> 20}")


@click.command(help=__doc__)
@click.option("-o", "--output", type=Path, default=ROOT / "dist/puna-gpu.pyz", help="[dist/puna-gpu.pyz]")
@click.option("--device", type=click.Choice(list(_WHEELS)), default="cuda", show_default=True)
@click.option("--python", default="3.12", show_default=True, help="That machine's version.")
@click.option("--machine", type=click.Choice(["x86_64", "aarch64"]), default="x86_64", show_default=True)
@click.option("--add", multiple=True, metavar="PACKAGE", help="One more that it lacks. Repeatable.")
def main(output, device, python, machine, add):
    with tempfile.TemporaryDirectory() as folder:
        write_pack(output, download([*_WHEELS[device], *add], python, machine, Path(folder)))
    print(f"{output}: {output.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
