"""Walks at random through grammars with llama.cpp's sampler: `gbnf_peer.py PREFIX VOCABULARY < grammars > walks`.

A walk is a list of steps, each the tokens that were allowed and the one that was taken.
"""

import ctypes
import json
import random
import sys
from ctypes import c_bool, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from libllama import structure

_CANDIDATE = np.dtype([("id", "i4"), ("logit", "f4"), ("p", "f4")])


class Candidates(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t), ("selected", c_int64), ("sorted", c_bool))


def walks(prefix, path, grammars, tokens, count, length):
    library = ctypes.CDLL(str(min(prefix.glob("lib/libllama.*"))))

    def call(name, result, *arguments):
        function = getattr(library, f"llama_{name}")
        function.restype = result
        return c_void_p(function(*arguments)) if result is c_void_p else function(*arguments)

    options = call("model_default_params", structure((prefix / "include/llama.h").read_text(), "llama_model_params"))
    options.vocab_only = True
    vocabulary = call("model_get_vocab", c_void_p, call("model_load_from_file", c_void_p, path.encode(), options))

    def walk(grammar, generator):
        sampler = call("sampler_init_grammar", c_void_p, vocabulary, grammar.encode(), b"root")
        steps = []
        assert sampler, grammar
        for _ in range(length):
            data = np.zeros(len(tokens), _CANDIDATE)
            data["id"] = tokens
            call("sampler_apply", None, sampler, ctypes.byref(Candidates(data.ctypes.data, len(data), -1, False)))
            allowed = data["id"][np.isfinite(data["logit"])].tolist()
            onward = [token for token in allowed if not call("vocab_is_eog", c_bool, vocabulary, c_int32(token))]
            marks = [token for token in onward if token < 128 and not chr(token).isalnum()]
            steps.append([allowed, generator.choice(generator.choice([marks or onward, onward]) or [None])])
            if not onward:
                break
            call("sampler_accept", None, sampler, c_int32(steps[-1][1]))
        return steps

    return [[walk(grammar, random.Random(seed)) for seed in range(count)] for grammar in grammars]


if __name__ == "__main__":
    json.dump(walks(Path(sys.argv[1]), sys.argv[2], **json.load(sys.stdin)), sys.stdout)
