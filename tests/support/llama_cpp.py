"""llama.cpp as an oracle. Each function skips the test when conda-forge's build is not on PATH."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

_POOLINGS = {None: -1, "none": 0, "mean": 1, "cls": 2, "last": 3, "rank": 4}


def logits(path, tokens, decoder_tokens=None):
    """A row for every token; for an encoder-decoder, for every one of the decoder's."""
    return _run(path, tokens=tokens, decoder_tokens=decoder_tokens)


def embedding(path, tokens, pooling=None):
    """One vector, not normalized, or with no pooling a row a token. By default the file says how to pool."""
    return _run(path, tokens=tokens, pooling=_POOLINGS[pooling])


def scores(path, tokens):
    """A reranker's outputs. llama.cpp gives every token the first token type, also in a pair of texts."""
    return embedding(path, tokens, "rank")


def seen(path, projector, text, images):
    """The `rows` of all views of the images, and the last token's `logits`. The text has <__media__> for each image."""
    bitmaps = [(*image.size, image.tobytes().hex()) for image in images]
    result = _ask("libmtmd.py", path, {"projector": str(projector), "text": text, "images": bitmaps})
    return {name: np.array(values, np.float32) for name, values in result.items()}


def tokenize(path, text):
    """The ids of a text, with no special tokens added."""
    command = [_program("llama-tokenize"), "--model", path, "--stdin", "--ids", "--no-escape", "--no-bos"]
    return json.loads(_output(command, text))


def quantize(source, out, type, pure=False):
    """Quantize by llama.cpp's recipe of this name, or with `pure` give every matrix the one type."""
    _output([_program("llama-quantize"), *(["--pure"] if pure else []), source, out, type, "2"])
    return out


def planned_formats(source, type, imatrix=None):
    """The formats of the tensors that llama.cpp's recipe would change."""
    command = [_program("llama-quantize"), "--dry-run", *(["--imatrix", imatrix] if imatrix else []), source, type]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {name: format.upper() for name, format in re.findall(r"\] (\S+) +- \[.* MiB \((\w+)\)", log)}


def library(name):
    """The path of one of its shared libraries."""
    return min(_prefix().glob(f"lib/lib{name}.*"))


def _prefix():
    prefix = Path(_program("llama-quantize")).resolve().parents[1]
    if not (prefix / "include" / "llama.h").exists():
        pytest.skip(f"{prefix} lacks llama.cpp's library and header")
    return prefix


def _program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH")


def _run(path, **job):
    return np.array(_ask("libllama.py", path, job), np.float32)


def _ask(script, path, job):
    # No program of llama.cpp's takes token ids and gives all logits, so this calls the library beside them.
    command = [sys.executable, Path(__file__).with_name(script), _prefix(), path]
    return json.loads(_output(command, json.dumps(job, default=lambda ids: ids.tolist())))


def _output(command, text=""):
    result = subprocess.run(command, input=text.encode(), capture_output=True)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-3000:]
    return result.stdout
