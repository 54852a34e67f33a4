"""The jobs of the feature cases, done with llama-cpp-python's `Llama` class."""

import base64
import sys
from pathlib import Path

from library import Library
from protocol import Unsupported, serve


class LlamaCppPython(Library):
    def open(self, model, **settings):
        from llama_cpp import Llama
        from llama_cpp.llama_chat_format import MTMDChatHandler

        if "projector" in model:
            settings["chat_handler"] = MTMDChatHandler(model["projector"], verbose=False, use_gpu=False)
        settings |= {"n_threads": self.threads, "n_threads_batch": self.threads, "flash_attn": True, "verbose": False}
        return Llama(model["path"], n_ctx=model["context"], lora_path=model.get("adapter"), **settings)

    def version(self):
        import llama_cpp

        return {"version": llama_cpp.__version__}

    def tokenize(self, model, text):
        self.loaded(model).tokenize(text.encode())

    def chat(self, model, messages, tools=None, schema=None, images=()):
        if images:
            urls = [f"data:image/jpeg;base64,{base64.b64encode(Path(path).read_bytes()).decode()}" for path in images]
            parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
            messages = [{"role": "user", "content": [*parts, {"type": "text", "text": messages[0]["content"]}]}]
        wanted = schema and {"type": "json_object", "schema": schema}
        options = {"tools": tools, "response_format": wanted, "max_tokens": model["tokens"], "temperature": 0}
        return {
            "generated": self.loaded(model).create_chat_completion(messages, **options)["usage"]["completion_tokens"]
        }

    def sample(self, model, prompt, tokens, logprobs, options):
        if options.keys() & {"dry_multiplier", "xtc_probability", "top_n_sigma"}:
            raise Unsupported
        options = {"mirostat_mode" if name == "mirostat" else name: value for name, value in options.items()}
        llama = self.loaded(model | {"context": 512}, logits_all=True)  # which its log-probabilities need
        return {
            "generated": llama(prompt, max_tokens=tokens, logprobs=logprobs, **options)["usage"]["completion_tokens"]
        }

    def embed(self, model, texts):
        self.loaded(model, embedding=True).embed(texts, normalize=True)

    def rerank(self, model, query, documents):
        from llama_cpp import LLAMA_POOLING_TYPE_RANK

        llama = self.loaded(model, embedding=True, pooling_type=LLAMA_POOLING_TYPE_RANK)
        llama.embed([f"{query} {document}" for document in documents])


if __name__ == "__main__":
    serve(LlamaCppPython(int(sys.argv[1])))
