"""Writes docs/families.md from the table of tiny models. Run `python -m support.families_page` in tests/."""

from collections import defaultdict
from pathlib import Path

from puna.models.registry import converter
from support.variants import discover

PAGE = Path(__file__).parents[2] / "docs" / "families.md"
_INTRODUCTION = """# Model families

<!-- Written by tests/support/families_page.py; edit the variants that it reads instead. -->

Each family is tested on tiny random models: puna's results must be within 0.1% of its oracles'. Most have not been run
on published weights; the last column names those that have. To add one, see [Adding a family](adding-a-family.md).

| GGUF architecture | Hugging Face classes tested | Oracles | Real weights run |
|---|---|---|---|"""
_DEPARTURES = """
## Where there is one oracle

puna agrees with the oracle that is named.

| GGUF architecture | Test model | Oracle | Why |
|---|---|---|---|"""


def render():
    families, departures = defaultdict(list), []
    for name, variant in discover().items():
        architecture = converter(variant.model_class).architecture
        families[architecture].append(variant)
        if variant.oracle != "both":
            departures.append(_row(f"`{architecture}`", name, variant.oracle, variant.departure))
    rows = [_family(architecture, variants) for architecture, variants in sorted(families.items())]
    return "\n".join([_INTRODUCTION, *rows, _DEPARTURES, *sorted(departures), ""])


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
