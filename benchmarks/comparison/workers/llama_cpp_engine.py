"""The jobs of the engine cases, done with llama.cpp's C interface.

It runs in llama-cpp-python's environment, where puna is not installed.
"""

import ctypes
import sys
import time

import llama_cpp as llama
import numpy as np
from protocol import serve

BATCH = 2048  # llama.cpp's default; it computes 512 tokens at a time


def _flash_attention(flash):
    return llama.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash else llama.LLAMA_FLASH_ATTN_TYPE_DISABLED


class Context:
    def __init__(self, path, threads, flash, length, streams=1, repack=True, **settings):
        model_settings = llama.llama_model_default_params()
        model_settings.n_gpu_layers = 0
        model_settings.use_extra_bufts = repack
        self.model = llama.llama_model_load_from_file(path.encode(), model_settings) or sys.exit(f"cannot load {path}")
        self.vocabulary = llama.llama_model_get_vocab(self.model)
        self.size = llama.llama_vocab_n_tokens(self.vocabulary)

        options = llama.llama_context_default_params()
        options.n_ctx = streams * length
        options.n_seq_max = streams
        options.n_batch = BATCH
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = _flash_attention(flash)
        for name, value in settings.items():
            setattr(options, name, value)
        self.context = llama.llama_init_from_model(self.model, options) or sys.exit("cannot make a context")
        self._batch = llama.llama_batch_init(BATCH, 0, 1)
        self._sampler = llama.llama_sampler_init_greedy()

    def use_default_sampling(self):
        self._sampler = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        cuts = llama.llama_sampler_init_top_p(0.95, 1), llama.llama_sampler_init_min_p(0.05, 1)
        draw = llama.llama_sampler_init_temp(0.8), llama.llama_sampler_init_dist(1)
        for stage in (llama.llama_sampler_init_top_k(40), *cuts, *draw):
            llama.llama_sampler_chain_add(self._sampler, stage)

    def tokenize(self, text):
        ids = (llama.llama_token * (len(text) + 8))()
        return ids[: llama.llama_tokenize(self.vocabulary, text, len(text), ids, len(ids), True, True)]

    def render(self, messages):
        turns = [llama.llama_chat_message(turn["role"].encode(), turn["content"].encode()) for turn in messages]
        array = (llama.llama_chat_message * len(turns))(*turns)
        text = ctypes.create_string_buffer(1 << 16)
        template = llama.llama_model_chat_template(self.model, None)
        length = llama.llama_chat_apply_template(template, array, len(turns), True, text, len(text))
        return text[:length] if length > 0 else sys.exit("llama.cpp does not know this chat template")

    def run(self, streams, position=0, all_outputs=False, skipped=0):
        """Evaluate some tokens of each stream. Yields the batch index of each output, while that output is there."""
        rows = [
            (token, position + i, stream, (all_outputs and i >= skipped) or i == len(ids) - 1)
            for stream, ids in enumerate(streams)
            for i, token in enumerate(ids)
        ]
        batch = self._batch
        for first in range(0, len(rows), BATCH):
            part = rows[first : first + BATCH]
            for i, row in enumerate(part):
                batch.token[i], batch.pos[i], batch.seq_id[i][0], batch.logits[i] = row
                batch.n_seq_id[i] = 1
            batch.n_tokens = len(part)
            if llama.llama_decode(self.context, batch):
                sys.exit("llama_decode failed")
            yield from (i for i in range(len(part)) if batch.logits[i])

    def clear_kv_cache(self):
        llama.llama_memory_clear(llama.llama_get_memory(self.context), False)

    def next_tokens(self, streams, position=0):
        return [[llama.llama_sampler_sample(self._sampler, self.context, i)] for i in self.run(streams, position)]

    def complete(self, prompts, tokens):
        """Decode some tokens after the first, and return when the first and the last came."""
        self.clear_kv_cache()
        latest = self.next_tokens(prompts)
        first = time.perf_counter()
        for i in range(tokens):
            latest = self.next_tokens(latest, len(prompts[0]) + i)
        return first, time.perf_counter()


def generate(path, threads, flash, prompt, tokens, streams, sample, repack=True):
    peer = Context(path, threads, flash, prompt + tokens + 1, streams, repack)
    if sample:
        peer.use_default_sampling()
    prompts = np.random.default_rng().integers(peer.size, size=(streams, prompt)).tolist()
    peer.complete([ids[:32] for ids in prompts], 4)
    start = time.perf_counter()
    first, last = peer.complete(prompts, tokens)
    return {"prefill": streams * prompt / (first - start), "decode": streams * tokens / (last - first)}


def embed(path, threads, flash, texts, together):
    peer = Context(path, threads, flash, 256, together, embeddings=True, kv_unified=True)
    width = llama.llama_model_n_embd(peer.model)

    def embed_all(texts):
        rows = [peer.tokenize(text.encode()) for text in texts]
        vectors = []
        for first in range(0, len(rows), together):
            streams = rows[first : first + together]
            peer.clear_kv_cache()
            list(peer.run(streams, all_outputs=True))
            vectors += [llama.llama_get_embeddings_seq(peer.context, i)[:width] for i in range(len(streams))]
        return sum(map(len, rows))

    embed_all(texts[:8])
    start = time.perf_counter()
    return {"rate": embed_all(texts) / (time.perf_counter() - start)}


def chat(path, threads, flash, messages, tokens):
    words = sum(len(turn["content"].split()) for turn in messages)
    peer = Context(path, threads, flash, 2 * words + tokens + 64)
    peer.complete([peer.tokenize(peer.render(messages))], tokens - 1)
    return {"finished": time.time()}


def logits(path, threads, flash, ids, out, kv_type="f16"):
    cache = getattr(llama, f"GGML_TYPE_{kv_type.upper()}")
    flash = flash or kv_type.startswith("q")  # it cannot quantize values otherwise
    peer = Context(path, threads, flash, len(ids), type_k=cache, type_v=cache)
    list(peer.run([ids], all_outputs=True))
    peer.clear_kv_cache()
    start = time.perf_counter()
    with open(out, "wb") as file:
        for i in peer.run([ids], all_outputs=True):
            file.write(np.ctypeslib.as_array(llama.llama_get_logits_ith(peer.context, i), [peer.size]).data)
    return {"rate": len(ids) / (time.perf_counter() - start)}


def chunks(path, threads, flash, rows):
    """The model's part of llama-perplexity: the logits of each chunk's second half, with no arithmetic on them."""
    peer = Context(path, threads, flash, len(rows[0]))
    times = []
    for ids in rows[:1] + rows:
        peer.clear_kv_cache()
        list(peer.run([ids], all_outputs=True, skipped=len(ids) // 2))
        llama.llama_synchronize(peer.context)
        times.append(time.perf_counter())
    return {"seconds": times[-1] - times[0]}


def see(path, projector, threads, flash, text, photo):
    from llama_cpp import mtmd_cpp as mtmd

    peer = Context(path, threads, flash, BATCH)
    options = mtmd.mtmd_context_params_default()
    options.use_gpu = False
    options.n_threads = threads
    options.flash_attn_type = _flash_attention(flash)
    vision = mtmd.mtmd_init_from_file(projector.encode(), peer.model, options) or sys.exit(f"cannot load {projector}")
    peer.complete([peer.tokenize(b"Hello")], 0)
    peer.clear_kv_cache()
    start = time.perf_counter()
    parts = mtmd.mtmd_input_chunks_init()
    bitmaps = (ctypes.c_void_p * 1)(mtmd.mtmd_helper_bitmap_init_from_file(vision, photo.encode(), False))
    marked = text.encode().replace(b"<image>", mtmd.mtmd_default_marker())
    prompt = mtmd.mtmd_input_text(marked, len(marked), False, True)
    end = ctypes.byref(llama.llama_pos())
    if mtmd.mtmd_tokenize(vision, parts, ctypes.byref(prompt), bitmaps, 1):
        sys.exit(f"cannot read {photo}")
    if mtmd.mtmd_helper_eval_chunks(vision, peer.context, parts, 0, 0, BATCH, True, end):
        sys.exit("mtmd_helper_eval_chunks failed")
    llama.llama_synchronize(peer.context)
    seconds = time.perf_counter() - start
    each = range(mtmd.mtmd_input_chunks_size(parts))
    views = filter(mtmd.mtmd_input_chunk_get_type, (mtmd.mtmd_input_chunks_get(parts, i) for i in each))  # 0 is text
    return {"seconds": seconds, "image_tokens": sum(map(mtmd.mtmd_input_chunk_get_n_tokens, views))}


def quantize(source, out, type, threads=0, importance=None):
    """`importance` is an archive of each tensor's mean squares."""
    options = llama.llama_model_quantize_default_params()
    options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{type.upper()}")
    options.nthread = threads
    if importance:
        arrays = dict(np.load(importance))
        floats = ctypes.POINTER(ctypes.c_float)
        entries = [(name.encode(), array.ctypes.data_as(floats), array.size) for name, array in arrays.items()]
        options.imatrix = (llama.llama_model_imatrix_data * (len(entries) + 1))(*entries)
    wall = time.perf_counter()
    processor = time.process_time()
    if llama.llama_model_quantize(source.encode(), out.encode(), ctypes.byref(options)):
        sys.exit(f"cannot quantize {source}")
    return {"seconds": time.perf_counter() - wall, "processor": time.process_time() - processor}


def encode(rows, out, type_id, block, size, weighted):
    """Encode each matrix of an archive on one thread, and save the bytes. The time leaves out building tables."""
    ggml = llama.llama_cpp._lib
    archive = np.load(rows)
    ggml.ggml_quantize_chunk.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    ggml.ggml_quantize_init(type_id)
    weights = archive["weights"].astype(np.float32)
    importance = archive["importance"]
    encoded = np.ones((len(weights), weights[0].size // block * size), np.uint8)
    start = time.process_time()
    for matrix, columns, data in zip(weights, importance, encoded):
        given = columns.ctypes.data if weighted else None
        ggml.ggml_quantize_chunk(type_id, matrix.ctypes.data, data.ctypes.data, 0, *matrix.shape, given)
    seconds = time.process_time() - start
    encoded.tofile(out)
    return {"processor": seconds}


def version():
    return {"version": f"llama-cpp-python {llama.__version__}"}


if __name__ == "__main__":
    llama.llama_backend_init()
    serve(sys.modules[__name__])
