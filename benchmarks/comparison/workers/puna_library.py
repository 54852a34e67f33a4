"""The jobs of the feature cases, done with puna's Python interface."""

import sys
import tempfile
from pathlib import Path

from library import Library
from protocol import serve


class Puna(Library):
    def open(self, model):
        import puna

        return puna.load(model["name"], threads=self.threads, speculate=False)

    def tokenize(self, model, text):
        self.loaded(model).tokenize(text)

    def chat(self, model, messages, **options):
        return {"generated": self.loaded(model).chat(messages, **options).usage.completion_tokens}

    def sample(self, model, prompt, tokens, logprobs, options):
        reply = self.loaded(model).generate(prompt, max_tokens=tokens, logprobs=logprobs, ignore_eos=True, **options)
        return {"generated": reply.usage.completion_tokens}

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


if __name__ == "__main__":
    serve(Puna(int(sys.argv[1])))
