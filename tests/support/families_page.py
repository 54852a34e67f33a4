"""Writes docs/families.md from the table of tiny models. Run `python -m support.families_page` in tests/."""

from collections import defaultdict
from pathlib import Path

from puna.models.registry import converter
from support.variants import discover

PAGE = Path(__file__).parents[2] / "docs" / "families.md"
_INTRODUCTION = """# Model families

<!-- Written by tests/support/families_page.py; edit the variants that it reads instead. -->

Each family is tested on tiny random models: puna's results must be within 0.1% of those of transformers and llama.cpp.
The last column names the few published models that have run. `puna show MODEL` gives a model's architecture. To add
one, see [Adding a family](adding-a-family.md).

| GGUF architecture | Hugging Face classes tested | Compared with | Real weights run |
|---|---|---|---|"""
_DEPARTURES = """
## Where only one is compared

puna agrees with the one that is named.

| GGUF architecture | Test model | Compared with | Why |
|---|---|---|---|"""
_FILES = """
## Files from elsewhere

No published file of these kinds has been run. The tests rebuild each layout from llama.cpp's or Ollama's source.

- **LongRoPE (Phi-3 and Phi-4-mini with 128k).** As in llama.cpp, the short factors are used if the model is loaded
  with no more than its original context (4,096), and otherwise the long ones. The default context is the whole
  128k.
- **YaRN with `rope.scaling.yarn_attn_factor`.** llama.cpp ignores the key. Its converter puts either transformers'
  `attention_factor` or vLLM's `attn_factor` there. puna reads a value above 1 as the former, the whole magnitude,
  and any other as the latter, a factor on the usual magnitude.
- **Settings that published files state wrongly** are put right: OLMo 3's YaRN magnitude, which llama.cpp applies
  twice; Gemma 4's `add_bos_token` of false; the soft cap in Ollama's Gemma 3 1B; and Gemma's turn and image tokens
  where they are typed as plain text.
- **Settings that they leave out** are supplied: Gemma adds no leading space, StarCoder 2 has a window of 4,096, and
  Qwen 1.5 gets a rope base of a million, with a warning. llama.cpp does none of these.
- **Bamba, from llama.cpp's converter.** Wrong results, in puna as in llama.cpp. That converter reorders whole
  heads, though rope turns half of each; a tiny model's logits were 20% off. Nothing in the file shows this. Use
  `puna convert`, whose file is right in both engines.
- **Ollama's own.** `deepseekocr`, `gptoss`, `gemma3` (with EmbeddingGemma), `gemma3n`, `gemma4`, `glm4moelite`,
  `glmocr`, `lfm2`, `llama4`, `mistral3`, `mllama`, `nemotron_h_moe`, `nemotron_h_omni`, `olmo3`, `qwen25vl`,
  `qwen3next`, `qwen3vl`, `qwen3vlmoe`, `qwen35`, `qwen35moe` and Arctic Embed 2 load as text models.
- **Refused, as by llama.cpp.** Mixtral files with a tensor for each expert, and Ollama's first `gptoss` files.
- **Refused, though llama.cpp runs them.** LFM2's embedding and ColBERT models, and gpt-oss with a second rope base.
  LLaVA and Moondream run as text models, with a warning that they cannot take images."""


def render():
    families = defaultdict(list)
    departures = []
    for name, variant in discover().items():
        architecture = variant.architecture or converter(variant.model_class).architecture
        families[architecture].append(variant)
        if variant.oracle != "both":
            departures.append(_row(f"`{architecture}`", name, variant.oracle, variant.departure))
    rows = [_family(architecture, variants) for architecture, variants in sorted(families.items())]
    return "\n".join([_INTRODUCTION, *rows, _DEPARTURES, *sorted(departures), _FILES, ""])


def _family(architecture, variants):
    classes = sorted({f"`{variant.model_class}`" for variant in variants})
    used = {variant.oracle for variant in variants}
    oracles = [oracle for oracle in ("transformers", "llama.cpp") if used & {oracle, "both"}]
    real = [variant.real for variant in variants if variant.real] or ["No"]
    return _row(f"`{architecture}`", *map(", ".join, (classes, oracles, real)))


def _row(*cells):
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
