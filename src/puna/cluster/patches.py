"""The parts of a step that are in use, as bytes that bring another process's step up to date."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from puna.graph.step import Step

Part = tuple[str | int, Any]  # a step's array, by its name or the number of its page table, and an index into it
Patch = list[tuple[str | int, Any, bytes]]


def _array(step: Step, name: str | int) -> NDArray[Any]:
    return step.pages[name] if isinstance(name, int) else getattr(step, name)


def taken(step: Step, parts: list[Part]) -> Patch:
    return [(name, index, _array(step, name)[index].tobytes()) for name, index in parts]


def apply(step: Step, patch: Patch) -> None:
    for name, index, data in patch:
        part = _array(step, name)[index]
        part[...] = np.frombuffer(data, part.dtype).reshape(part.shape)


def _rows(step: Step) -> tuple[slice, slice, slice]:
    return slice(int(step.token_count[0])), slice(int(step.run_count[0])), slice(int(step.output_count[0]))


def for_layers(step: Step, pages: int) -> list[Part]:
    """What every stage reads. No sequence has more than so many `pages`."""
    tokens, runs, outputs = _rows(step)
    parts: list[Part] = [(name, slice(1)) for name in ("token_count", "run_count", "output_count")]
    parts += [("tokens", tokens), ("runs", runs), ("outputs", outputs), ("scales", tokens)]
    parts += [(cache, (runs, slice(pages))) for cache in range(len(step.pages))]
    return [*parts, ("input_embeddings", tokens)] if step.tokens["has_embeddings"][tokens].any() else parts


def for_sampling(step: Step) -> list[Part]:
    """What the last stage reads besides."""
    _, runs, outputs = _rows(step)
    parts: list[Part] = [("sampling", runs), *((name, (run, columns)) for name, run, columns in step.sampler_inputs())]
    return [*parts, ("masks", outputs)] if step.sampling["masked"][runs].any() else parts


def crossing(step: Step, passed: list[slice]) -> list[Part]:
    """What a stage gives to the next."""
    return [("states", (_rows(step)[0], columns)) for columns in passed]


def picks(step: Step) -> list[Part]:
    """What the last stage gives back."""
    _, runs, outputs = _rows(step)
    top = outputs, slice(int(step.sampling["top_logprobs"][runs].max(initial=0)))
    return [("picks", outputs), ("top_ids", top), ("top_logprobs", top)]
