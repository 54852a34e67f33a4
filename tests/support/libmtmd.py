"""Runs a text with images through llama.cpp: `libmtmd.py PREFIX MODEL < job.json > result.json`. See libllama.py."""

import ctypes
import json
import sys
from ctypes import POINTER, byref, c_float, c_int32, c_size_t, c_void_p
from pathlib import Path

from libllama import caller, opened, structure

_TEXT_CHUNK = 0
_FLASH_ATTENTION_OFF = 0


def run(prefix, path, projector, text, images):
    llama, model, context = opened(prefix, path, 2048)
    call = caller(prefix, "mtmd")
    header = (prefix / "include" / "mtmd.h").read_text()
    options = call("context_params_default", structure(header, "mtmd_context_params"))
    options.use_gpu = False
    options.warmup = False
    options.n_threads = 1
    options.flash_attn_type = _FLASH_ATTENTION_OFF
    options.image_min_tokens = 1  # so that it leaves a small image as it is
    seeing = call("init_from_file", c_void_p, projector.encode(), model, options)
    bitmaps = [call("bitmap_init", c_void_p, width, height, bytes.fromhex(data)) for width, height, data in images]
    spelt = ctypes.create_string_buffer(text.encode())
    given = structure(header, "mtmd_input_text")()
    given.text = ctypes.addressof(spelt)
    given.add_special = True
    given.parse_special = True
    given.text_len = len(spelt.value)  # a field of newer releases
    chunks = call("input_chunks_init", c_void_p)
    listed = (c_void_p * len(bitmaps))(*bitmaps)
    assert call("tokenize", c_int32, seeing, chunks, byref(given), listed, c_size_t(len(bitmaps))) == 0

    views = []
    width = llama("model_n_embd_inp", c_int32, model)
    for i in range(call("input_chunks_size", c_size_t, chunks)):
        chunk = call("input_chunks_get", c_void_p, chunks, c_size_t(i))
        if call("input_chunk_get_type", c_int32, chunk) != _TEXT_CHUNK:
            assert call("encode_chunk", c_int32, seeing, chunk) == 0
            size = call("input_chunk_get_n_tokens", c_size_t, chunk) * width
            views += call("get_output_embd", POINTER(c_float), seeing)[:size]
    assert call("helper_eval_chunks", c_int32, seeing, context, chunks, 0, 0, 2048, True, byref(c_int32())) == 0
    size = llama("vocab_n_tokens", c_int32, llama("model_get_vocab", c_void_p, model))
    rows = [views[start : start + width] for start in range(0, len(views), width)]
    return {"rows": rows, "logits": llama("get_logits_ith", POINTER(c_float), context, -1)[:size]}


if __name__ == "__main__":
    json.dump(run(Path(sys.argv[1]), sys.argv[2], **json.load(sys.stdin)), sys.stdout)
