"""Which of a Hugging Face repository's GGUF files a tag stands for."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

DEFAULTS = ("Q4_K_M", "Q8_0")  # as in llama.cpp

_GGUF = re.compile(r"(?P<model>.+?)(?:-\d{5}-of-(?P<shards>\d{5}))?\.gguf", re.IGNORECASE)
# Draft heads cannot run alone. A whole model that includes its own head may have MTP inside its name.
_NOT_A_MODEL = re.compile(
    r"mmproj|(^|/)mtp[-_.]|(^|[./_-])(eagle-?3|dflash\d?|dspark)[./_-]|(^|[./_-])imatrix\.gguf$", re.IGNORECASE
)
_PERHAPS_A_DRAFT = re.compile(r"(^|/)(mtp/|(drafts?|drafter|eagle\d?|medusa)[/_-])", re.IGNORECASE)
# The kinds of draft that are published beside models, with those that draft most cheaply on a CPU first.
_DRAFTS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (r"(^|/)mtp[-_./]", r"(^|[./_-])eagle-?3[./_-]", r"(^|[./_-])dflash[./_-]")
]
_DRAFT_TAGS = ("q4_k_m", "q4_0", "q8_0", "f16", "bf16")
_LARGEST_DRAFT = 0.25  # of its model's size; a larger one cannot pay, or is a whole model
_PROJECTOR = re.compile(r".*mmproj.*\.gguf", re.IGNORECASE)
_PROJECTOR_TAGS = ("f16", "bf16", "f32", "q8_0")
# What a file's name may hold besides the model's: its role, its shard and its precision.
_NOT_THE_NAME = re.compile(
    r"(?<![a-z0-9])(mmproj|mtp|eagle-?3|dflash|model|ggml|gguf|ud|\d{5}-of-\d{5}|b?fp?(16|32)|mxfp4"
    r"|[it]?q\d(_[a-z0-9]{1,3})*)(?![a-z0-9])"
)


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
    return _by_precision(sorted(filter(_PROJECTOR.fullmatch, files)), _PROJECTOR_TAGS)


def draft(sizes: Mapping[str, int], shards: list[str]) -> str | None:
    """The best draft for a model, if there is one among some files of these sizes."""
    marked = sorted(file for file in sizes if any(kind.search(file) for kind in _DRAFTS))
    if not marked:
        return None
    most = _LARGEST_DRAFT * sum(sizes[shard] for shard in shards)
    whole = [match for file in marked if (match := _GGUF.fullmatch(file)) and not match["shards"]]
    small = [match.string for match in whole if sizes[match.string] <= most and not _PROJECTOR.fullmatch(match.string)]
    model = bare_name(shards[0])
    alone = {bare_name(other) for other in gguf_models(sizes)} <= {model}
    own = [file for file in small if bare_name(file) == model or (alone and bare_name(file) in model)]
    return next((file for kind in _DRAFTS for file in _by_precision(list(filter(kind.search, own)), _DRAFT_TAGS)), None)


def bare_name(file: str) -> str:
    """The letters and digits of a file's name that say which model it is of."""
    return re.sub(r"[\W_]", "", _NOT_THE_NAME.sub("", file.rpartition("/")[2].lower()))


def _by_precision(files: list[str], tags: Iterable[str]) -> list[str]:
    preferred = [file for tag in tags for file in files if re.search(rf"[._-]{tag}[._-]", file.lower())]
    return list(dict.fromkeys(preferred + files))
