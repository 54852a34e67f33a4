"""Which of a Hugging Face repository's GGUF files a tag stands for."""

import re
from collections import defaultdict
from collections.abc import Iterable

DEFAULTS = ("Q4_K_M", "Q8_0")  # as in llama.cpp

_GGUF = re.compile(r"(?P<model>.+?)(?:-\d{5}-of-(?P<shards>\d{5}))?\.gguf", re.IGNORECASE)
# Draft heads cannot run alone. A whole model that includes its own head may have MTP inside its name.
_NOT_A_MODEL = re.compile(
    r"mmproj|(^|/)mtp[-_.]|(^|[./_-])(eagle-?3|dflash\d?|dspark)[./_-]|(^|[./_-])imatrix\.gguf$", re.IGNORECASE
)
_PERHAPS_A_DRAFT = re.compile(r"(^|/)(mtp/|(drafts?|drafter|eagle\d?|medusa)[/_-])", re.IGNORECASE)
_PROJECTOR = re.compile(r".*mmproj.*\.gguf", re.IGNORECASE)
_PROJECTOR_TAGS = ("f16", "bf16", "f32", "q8_0")


def gguf_models(files: Iterable[str]) -> dict[str, list[str]]:
    """Each whole GGUF model among some files: its path less the shard number and extension, and its files in order."""
    groups: dict[tuple[str, int], list[str]] = defaultdict(list)
    for file in sorted(files):
        if (match := _GGUF.fullmatch(file)) and not _NOT_A_MODEL.search(file):
            groups[match["model"], int(match["shards"] or 1)].append(file)
    whole = {model: shards for (model, count), shards in groups.items() if len(shards) == count}
    return {model: shards for model, shards in whole.items() if not _PERHAPS_A_DRAFT.search(model)} or whole


def default(models: list[str]) -> list[str]:
    """The models that a name without a tag may stand for."""
    return next(filter(None, (choose(models, tag) for tag in DEFAULTS)), models)


def choose(models: list[str], tag: str) -> list[str]:
    """The models whose names end in the tag.

    A name that only adds words to another's, as in UD-Q4_K_M, loses to that one.
    """
    ending = re.compile(rf"(^|[/._-]){re.escape(tag.removesuffix('.gguf'))}$", re.IGNORECASE)
    stems = {model: model[: match.start()] for model in models if (match := ending.search(model))}
    shortest = min(stems.values(), key=len, default="")
    if all(stem.startswith(shortest) for stem in stems.values()):
        return [model for model, stem in stems.items() if stem == shortest]
    return list(stems)


def shortest(models: list[str], model: str) -> str | None:
    """The shortest tag that picks this model alone."""
    name = model.rpartition("/")[2]
    starts = [0, *(mark.end() for mark in re.finditer(r"[.-]", name))]
    return next((name[start:] for start in reversed(starts) if choose(models, name[start:]) == [model]), None)


def projector(files: Iterable[str]) -> list[str]:
    """The best projector (mmproj) among these files, if there is one."""
    return projectors(files)[:1]


def projectors(files: Iterable[str]) -> list[str]:
    """The projectors among these files, with the usual precisions first."""
    found = sorted(filter(_PROJECTOR.fullmatch, files))
    preferred = [file for tag in _PROJECTOR_TAGS for file in found if re.search(rf"[._-]{tag}[._-]", file.lower())]
    return list(dict.fromkeys(preferred + found))
