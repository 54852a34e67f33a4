"""Runs one job through llama.cpp's library: `libllama.py PREFIX MODEL < job.json > result.json`.

It is a program of its own because the library ends the process on input that it dislikes.
"""

import ctypes
import json
import re
import sys
from ctypes import POINTER, c_bool, c_float, c_int32, c_void_p
from pathlib import Path

_SCALARS = {"bool": c_bool, "float": c_float, "int": c_int32, "int32_t": c_int32, "uint32_t": c_int32, "enum": c_int32}
_F32 = 0
_FLASH_ATTENTION_OFF = 0
_NO_POOLING = 0
_RANK_POOLING = 4


def structure(header, name):
    """A structure as the installed header declares it, since the fields change from release to release."""
    body = re.search(rf"struct {name} {{(.*?)}}", re.sub(r"//.*", "", header), re.DOTALL)[1]
    fields = [
        (re.findall(r"\w+", field)[-1], c_void_p if "*" in field else _SCALARS.get(field.split()[0], c_void_p))
        for field in body.split(";")[:-1]
    ]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def caller(prefix, stem):
    library = ctypes.CDLL(str(min(prefix.glob(f"lib/lib{stem}.*"))))

    def call(name, result, *arguments):
        function = getattr(library, f"{stem}_{name}")
        function.restype = result
        value = function(*arguments)
        return c_void_p(value or sys.exit(f"{stem}_{name} failed")) if result is c_void_p else value

    return call


def opened(prefix, path, length, pooling=None):
    """The function that calls the library, a model, and a context for so many tokens."""
    call = caller(prefix, "llama")
    header = (prefix / "include" / "llama.h").read_text()
    call("backend_init", None)
    model_options = call("model_default_params", structure(header, "llama_model_params"))
    model_options.n_gpu_layers = 0
    model = call("model_load_from_file", c_void_p, path.encode(), model_options)

    options = call("context_default_params", structure(header, "llama_context_params"))
    options.n_ctx = options.n_batch = options.n_ubatch = length
    options.n_threads = options.n_threads_batch = 1
    options.type_k = options.type_v = _F32
    options.flash_attn_type = _FLASH_ATTENTION_OFF
    if pooling is not None:
        options.embeddings = True
        options.pooling_type = pooling
    return call, model, call("init_from_model", c_void_p, model, options)


def run(prefix, path, tokens, decoder_tokens=None, pooling=None):
    call, model, context = opened(prefix, path, max(256, len(tokens), len(decoder_tokens or [])), pooling)
    header = (prefix / "include" / "llama.h").read_text()

    def step(name, ids):
        values = (c_int32 * len(ids))(*ids)
        wanted = (c_bool * len(ids))(*[True] * len(ids))
        batch = call("batch_get_one", structure(header, "llama_batch"), values, len(ids))
        batch.logits = ctypes.addressof(wanted)
        assert call(name, c_int32, context, batch) == 0

    def row(name, index, width):
        return call(name, POINTER(c_float), context, index)[:width]

    step("encode" if call("model_has_encoder", c_bool, model) else "decode", tokens)
    if decoder_tokens:
        step("decode", decoder_tokens)
    if pooling is None:
        width = call("vocab_n_tokens", c_int32, call("model_get_vocab", c_void_p, model))
        return [row("get_logits_ith", i, width) for i in range(len(decoder_tokens or tokens))]
    pooling = call("pooling_type", c_int32, context)
    width = call("model_n_cls_out" if pooling == _RANK_POOLING else "model_n_embd", c_int32, model)
    if pooling == _NO_POOLING:
        return [row("get_embeddings_ith", i, width) for i in range(len(tokens))]
    return row("get_embeddings_seq", 0, width)


if __name__ == "__main__":
    json.dump(run(Path(sys.argv[1]), sys.argv[2], **json.load(sys.stdin)), sys.stdout)
