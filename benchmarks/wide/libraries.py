"""Does jobs with a Python library: `libraries.py puna|peer THREADS`, with a job on each line of its input.

The peer's environment has no puna, and puna's has no peer.
"""

import base64
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LOGPROBS = 5


class Unsupported(Exception):
    """This side lacks the feature."""


class Library:
    """Keeps the last model loaded. A method that writes returns how many tokens it wrote."""

    def __init__(self, threads):
        self.threads = threads
        self._key = None
        self._loaded = None

    def loaded(self, model, **settings):
        if self._key != (model, settings):
            self.unload()
            self._key, self._loaded = (model, settings), self.open(model, **settings)
        return self._loaded

    def unload(self):
        if self._loaded:
            self._loaded.close()
        self._key = self._loaded = None

    def start(self, model, prompt):
        job = json.dumps({"method": "load", "model": model, "prompt": prompt})
        subprocess.run([sys.executable, *sys.argv], input=job.encode(), stdout=subprocess.DEVNULL, check=True)

    def load(self, model, prompt):
        self.chat(model, [{"role": "user", "content": prompt}])
        self.unload()


class Puna(Library):
    def open(self, model):
        import puna

        return puna.load(model["name"], threads=self.threads, speculate=False)

    def tokenize(self, model, text):
        self.loaded(model).tokenize(text)

    def chat(self, model, messages, **options):
        return self.loaded(model).chat(messages, **options).usage.completion_tokens

    def sample(self, model, prompt, tokens, options):
        reply = self.loaded(model).generate(prompt, max_tokens=tokens, logprobs=LOGPROBS, ignore_eos=True, **options)
        return reply.usage.completion_tokens

    def embed(self, model, texts):
        self.loaded(model).embed(texts)

    def rerank(self, model, query, documents):
        self.loaded(model).rerank(query, documents)

    def convert(self, folder):
        import puna

        with tempfile.TemporaryDirectory() as out:
            puna.convert(folder, Path(out, "model.gguf"), "f16")

    def list(self, count):
        from puna import store

        assert len(store.models()) >= count


class Peer(Library):
    """llama-cpp-python's own high-level class."""

    def open(self, model, **settings):
        from llama_cpp import Llama
        from llama_cpp.llama_chat_format import MTMDChatHandler

        if "projector" in model:
            settings["chat_handler"] = MTMDChatHandler(model["projector"], verbose=False, use_gpu=False)
        settings |= {"n_threads": self.threads, "n_threads_batch": self.threads, "flash_attn": True, "verbose": False}
        return Llama(model["path"], n_ctx=model["context"], lora_path=model.get("adapter"), **settings)

    def tokenize(self, model, text):
        self.loaded(model).tokenize(text.encode())

    def chat(self, model, messages, tools=None, schema=None, images=()):
        if images:
            urls = [f"data:image/jpeg;base64,{base64.b64encode(Path(path).read_bytes()).decode()}" for path in images]
            parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
            messages = [{"role": "user", "content": [*parts, {"type": "text", "text": messages[0]["content"]}]}]
        wanted = schema and {"type": "json_object", "schema": schema}
        options = {"tools": tools, "response_format": wanted, "max_tokens": model["tokens"], "temperature": 0}
        return self.loaded(model).create_chat_completion(messages, **options)["usage"]["completion_tokens"]

    def sample(self, model, prompt, tokens, options):
        if options.keys() & {"dry_multiplier", "xtc_probability", "top_n_sigma"}:
            raise Unsupported
        options = {"mirostat_mode" if name == "mirostat" else name: value for name, value in options.items()}
        llama = self.loaded(model | {"context": 512}, logits_all=True)  # which its log-probabilities need
        return llama(prompt, max_tokens=tokens, logprobs=LOGPROBS, **options)["usage"]["completion_tokens"]

    def embed(self, model, texts):
        self.loaded(model, embedding=True).embed(texts, normalize=True)

    def rerank(self, model, query, documents):
        from llama_cpp import LLAMA_POOLING_TYPE_RANK

        llama = self.loaded(model, embedding=True, pooling_type=LLAMA_POOLING_TYPE_RANK)
        llama.embed([f"{query} {document}" for document in documents])


def timed(side, job):
    """The seconds of a job and the tokens that it wrote, or None if the side lacks it."""
    arguments = dict(job)
    if not (method := getattr(side, arguments.pop("method"), None)):
        return None
    try:
        start = time.perf_counter()
        written = method(**arguments)
        return time.perf_counter() - start, written
    except Unsupported:
        return None


if __name__ == "__main__":
    library = {"puna": Puna, "peer": Peer}[sys.argv[1]](int(sys.argv[2]))
    for line in sys.stdin:
        print(json.dumps(timed(library, json.loads(line))), flush=True)
