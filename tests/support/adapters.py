"""Random LoRA adapters for the tiny models, as PEFT saves and runs them."""

import copy
import shutil
import subprocess
import tempfile
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import peft
import pytest
import torch

import puna
from support.tiny import Tiny

TEXT = " ".join(
    f"In {year} the river rose by {year * 37 % 101} inches, and the mill stood still." for year in range(12)
)


@dataclass
class Adapted:
    base: Tiny
    model: peft.PeftModel
    folder: Path

    @cached_property
    def gguf(self):
        puna.convert(self.folder, path := self.folder.with_suffix(".gguf"), base=self.base.folder)
        return path

    @cached_property
    def expected(self):
        return replace(self.base, model=self.model.base_model).expected


def adapted(base, seed=0, **settings):
    """By default, every linear layer but the head is changed by about half its size."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    folder = Path(tempfile.mkdtemp(dir=base.folder.parent))
    random = torch.Generator().manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(copy.deepcopy(base.model), config).eval()
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.data = torch.randn(parameter.shape, generator=random) * 0.6 / parameter.shape[-1] ** 0.5
        model.save_pretrained(folder, save_embedding_layers="embed_tokens" in config.target_modules)
    return Adapted(base, model, folder)


def output(base, path=None, **settings):
    """What puna gives where the oracle gives `base.expected`."""
    with puna.load(path or base.gguf, threads=1, **settings) as model:
        if base.decoder_tokens:
            return model.logits(base.decoder_tokens, source=base.tokens)
        if base.variant.output == "logits":
            return model.logits(base.tokens)
        return model.embed([base.tokens], pooling="none", normalize=False)[0]


def run_llama_cpp(name, model, *arguments):
    program = shutil.which(name) or pytest.skip(f"{name} is not on PATH")
    command = [program, "-m", model, "-c", "64", "-b", "64", "-t", "1", "--no-escape", *arguments]
    result = subprocess.run(command, capture_output=True, timeout=60)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-3000:]


def llama_cpp_difference(model, flags, adapters, folder):
    """The largest difference in a log-probability between llama.cpp with these flags and puna with these adapters."""
    (folder / "text").write_text(TEXT)
    saving = ["-f", folder / "text", "--chunks", "2", "--save-all-logits", folder / "logits"]
    run_llama_cpp("llama-perplexity", model, *saving, *flags)
    with puna.load(model, adapters=adapters, threads=1) as loaded:
        ours, plain = (puna.perplexity(m, base=folder / "logits").base for m in (loaded, loaded.with_adapters([])))
    assert plain.difference > 0.5
    return ours.difference
