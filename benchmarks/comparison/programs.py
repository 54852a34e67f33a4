"""puna and Ollama as their users reach them: over HTTP and on the command line."""

import base64
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import click
from serving import OLLAMA_SETTINGS, last_line, running_server

from comparison.engines import Engine
from comparison.workers.protocol import Unsupported

_LLAMA_ONLY = {"dry_multiplier", "xtc_probability", "top_n_sigma", "mirostat"}


class _OllamaApi(Engine):
    """Ollama's routes, which both servers have."""

    def __init__(self, stack, program, flags, environment):
        self.program = program
        self._serve = [*program, "serve", *flags]
        self._environment = environment
        self.port, self.client_environment = stack.enter_context(running_server(self._serve, **environment))

    def client(self, *arguments, **options):
        return _run([*self.program, *arguments], self.client_environment, **options)

    def version(self):
        return last_line(self.port, "/api/version")

    def start(self, model, prompt):
        with running_server(self._serve, **self._environment) as (port, _):
            last_line(port, "/api/generate", {"model": model["name"], "prompt": prompt})

    def load(self, model, prompt):
        self.post("/api/generate", model, prompt=prompt, keep_alive=0)

    def post(self, path, model, **body):
        return last_line(self.port, path, {"model": model["name"], **body})

    def chat(self, model, messages, tools=(), schema="", images=()):
        encoded = [base64.b64encode(Path(path).read_bytes()).decode() for path in images]
        messages = [*messages[:-1], messages[-1] | {"images": encoded}]
        return {"generated": self.post("/api/chat", model, messages=messages, tools=tools, format=schema)["eval_count"]}

    def sample(self, model, prompt, tokens, logprobs, options):
        if options.keys() & _LLAMA_ONLY:
            raise Unsupported
        body = {"prompt": prompt, "raw": True, "logprobs": True, "top_logprobs": logprobs}
        return {
            "generated": self.post("/api/generate", model, options=options | {"num_predict": tokens}, **body)[
                "eval_count"
            ]
        }

    def embed(self, model, texts):
        assert len(self.post("/api/embed", model, input=texts)["embeddings"]) == len(texts)

    def list(self, count):
        assert len(last_line(self.port, "/api/tags")["models"]) >= count

    def convert(self, folder):
        """The command uploads the folder, and the server converts it."""
        _create(self.client, "converted", [f"FROM {folder}"])
        self.client("rm", "converted")


class OllamaServer(_OllamaApi):
    name = "ollama"

    def __init__(self, stack, program, home):
        super().__init__(stack, [program], [], OLLAMA_SETTINGS | {"HOME": str(home), "OLLAMA_MODELS": str(home)})

    def create(self, name, lines, template):
        _create(self.client, name, lines + ([f'TEMPLATE """{template}"""'] if template else []))


class PunaServer(_OllamaApi):
    name = "puna"

    def __init__(self, stack, environment):
        super().__init__(stack, [sys.executable, "-m", "puna"], ["--no-speculate"], environment)

    def create(self, name, lines, template):
        """The file's own template is used."""
        _create(self.client, name, lines)

    def tokenize(self, model, text):
        self.post("/tokenize", model, content=text)

    def sample(self, model, prompt, tokens, logprobs, options):
        if not options.keys() & _LLAMA_ONLY:
            return super().sample(model, prompt, tokens, logprobs, options)
        body = {"prompt": prompt, "stream": True, "n_predict": tokens, "n_probs": logprobs}
        return {"generated": self.post("/completion", model, **body, **options)["tokens_predicted"]}

    def rerank(self, model, query, documents):
        self.post("/v1/rerank", model, query=query, documents=documents)


class OllamaCommand(Engine):
    """Its server is already running, but loads the model for each command, as `puna run` does."""

    name = "ollama"

    def __init__(self, server):
        self._client = server.client
        self.convert = server.convert
        self.version = server.version

    def load(self, model, prompt):
        self._client("run", model["name"], prompt, "--keepalive", "0")

    def chat(self, model, messages, tools=None, schema=None, images=()):
        if tools or len(messages) > 1:
            raise Unsupported
        flags = ["--format", json.dumps(schema)] if schema else []
        self._client("run", model["name"], messages[0]["content"], *images, "--keepalive", "0", *flags)

    def embed(self, model, texts):
        if len(texts) > 1:
            raise Unsupported
        self.load(model, texts[0])

    def list(self, count):
        assert self._client("list").count(b"\n") > count


class PunaCommand(Engine):
    name = "puna"

    def __init__(self, environment):
        self._environment = os.environ | environment
        self._environment.pop("OLLAMA_HOST", None)

    def _puna(self, *arguments, **options):
        return _run([sys.executable, "-m", "puna", *arguments], self._environment, **options)

    def _answer(self, model, prompt, *flags):
        reply = json.loads(self._puna("run", model["name"], prompt, "--no-speculate", "--json", *flags))
        return {"generated": reply["usage"]["completion_tokens"]}

    def load(self, model, prompt):
        self._answer(model, prompt)

    def tokenize(self, model, text):
        self._puna("tokenize", model["name"], input=text.encode())

    def chat(self, model, messages, images=(), **structure):
        if len(messages) > 1:
            raise Unsupported
        flags = [f"--{name}={json.dumps(value)}" for name, value in structure.items()]
        return self._answer(model, messages[0]["content"], *flags, *(f"--image={path}" for path in images))

    def sample(self, model, prompt, tokens, logprobs, options):
        options = options | {"max_tokens": tokens, "logprobs": logprobs}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        return self._answer(model, prompt, "--raw", "--ignore-eos", *flags)

    def embed(self, model, texts):
        assert self._puna("embed", model["name"], input="\n".join(texts).encode()).count(b"\n") == len(texts)

    def convert(self, folder):
        _create(self._puna, "converted", [f"FROM {folder}"])
        self._puna("rm", "converted")

    def list(self, count):
        assert self._puna("list").count(b"\n") > count


def _run(command, environment, input=b""):
    done = subprocess.run(command, env=environment, input=input, capture_output=True)
    if done.returncode:
        raise click.ClickException(f"{' '.join(command)[:200]} failed: {done.stderr.decode(errors='replace')[-1000:]}")
    return done.stdout


def _create(command, name, lines):
    with tempfile.TemporaryDirectory() as folder:
        (modelfile := Path(folder, "Modelfile")).write_text("\n".join(lines) + "\n")
        command("create", name, "-f", str(modelfile))
