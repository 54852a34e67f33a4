"""A file that is cut short while it is read gives an error. Each case runs in a child, which SIGBUS would kill."""

import itertools
import os
import shutil

import pytest
from support.faults import DONE, REFUSED, forked
from support.stepping import ids
from support.tiny import tiny
from support.vision_models import picture, vision_model

import puna
from puna import gguf
from puna.backends.cpu import weights
from puna.gguf import header

pytestmark = pytest.mark.skipif(not hasattr(os, "preadv"), reason="the system lets nobody cut a mapped file")


def outcomes(original, folder, use):
    """Run `use` with the file truncated before read 1, 2, 4 and so on, until it ends before that read."""

    def cut_at(file, wanted):
        reads = itertools.count(1)
        read = os.preadv

        def cutting(descriptor, *arguments):
            if os.path.samestat(os.fstat(descriptor), os.stat(file)) and next(reads) == wanted:
                os.truncate(file, 0)
            return read(descriptor, *arguments)

        os.preadv = cutting
        use(file)

    found = []
    while DONE not in found and len(found) < 20:
        file = shutil.copy(original, folder)
        found.append(forked(lambda file=file: cut_at(file, 2 ** len(found))))
    return found


@pytest.mark.parametrize("name", ["llama", "deepseek2"])
def test_while_it_is_loaded_and_its_state_is_saved(name, tmp_path):
    found = outcomes(
        tiny(name).gguf, tmp_path, lambda file: puna.load(file, threads=2).save_state(tmp_path / "s", [7, 8])
    )
    assert len(found) > 4 and found == [REFUSED] * (len(found) - 1) + [DONE]


def test_while_the_first_image_is_encoded(tmp_path):
    model = vision_model("smolvlm")

    def look(projector):
        puna.load(model.gguf, projector=projector, threads=1).chat("What?", images=picture(20, 20), max_tokens=1)

    found = outcomes(model.projector, tmp_path, look)
    assert len(found) > 4 and found == [REFUSED] * (len(found) - 1) + [DONE]


@pytest.mark.parametrize("name", ["llama", "deepseek2"])
@pytest.mark.parametrize("piece", [1, 40_000])
def test_the_size_of_the_reads_changes_nothing(name, piece, monkeypatch):
    def read():
        with puna.load(tiny(name).gguf, threads=2) as model:
            return gguf.read(tiny(name).gguf).metadata.texts("tokenizer.ggml.tokens"), model.logits(ids(40)).tobytes()

    wanted = read()
    monkeypatch.setattr(header, "_READ_AHEAD", 16)
    monkeypatch.setattr(weights, "_PIECE_BYTES", piece)
    monkeypatch.setattr(weights, "_GROUP_BYTES", 3 * piece)
    assert read() == wanted
