"""The embedding job of the engine cases, done with ONNX Runtime. It runs in an environment of its own."""

import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from protocol import Unsupported, serve
from tokenizers import Tokenizer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


def embed(path, threads, texts, together):
    if not Path(path).name.startswith("minilm"):
        raise Unsupported
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(REPOSITORY, "onnx/model_quantized.onnx"), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def embed_batch(rows):
        mask = np.arange(len(rows[-1])) < np.array([[len(ids)] for ids in rows])
        padded = np.zeros(mask.shape, np.int64)
        padded[mask] = np.concatenate(rows)
        inputs = {"input_ids": padded, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * padded}
        sums = np.einsum("btd,bt->bd", session.run(None, inputs)[0], mask.astype(np.float32))
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def embed_all(texts):
        rows = sorted((encoding.ids for encoding in tokenizer.encode_batch(texts)), key=len)
        np.concatenate([embed_batch(rows[first : first + together]) for first in range(0, len(rows), together)])
        return sum(map(len, rows))

    embed_all(texts[:8])
    start = time.perf_counter()
    return {"rate": embed_all(texts) / (time.perf_counter() - start)}


def version():
    return {"version": onnxruntime.__version__}


if __name__ == "__main__":
    serve(sys.modules[__name__])
