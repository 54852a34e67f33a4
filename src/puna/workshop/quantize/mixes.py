"""The named mixes, such as Q4_K_M: which format each tensor gets. They agree with llama.cpp's."""

import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from puna.errors import UnsupportedError
from puna.gguf import Metadata
from puna.quant import FORMATS, Format

log = logging.getLogger("puna")

Shape = tuple[int, ...]

# Matrices that are small and sensitive, or that llama.cpp reads with operations that need floats.
_KEPT = re.compile(
    r"(_norm|ffn_gate_(inp|tid2eid)|^token_types|shortconv\.conv|indexer\.[kq]_proj|attn_rel_b"
    r"|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused))\.weight"
    r"|altup|laurel|per_layer_model_proj|ssm_conv1d|position_embd|\.rel_pos|\.patch_(embd|merger)"
    r"|sam\.(pos_embd|neck\.|net_)|a\.rvq\.codebook|mm\.a\.code_embd"
)
_ROLES = {
    "head": r"^output\.weight",
    "embedding": r"^(per_layer_)?token_embd\.weight",
    "v": r"attn_(v|qkv|kv_b)\.weight",
    "k": r"attn_k\.weight",
    "q": r"attn_q\.weight",
    "o": r"attn_output\.weight",
    "up": "ffn_up",
    "gate": "ffn_gate",
    "down": "ffn_down",
}
# For rows that a format's blocks do not divide. What is left after these is F16.
_FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_FALLBACKS |= {name: "IQ4_NL" for name in FORMATS if name.startswith(("IQ", "NV"))}
_FALLBACKS |= dict.fromkeys(["Q1_0", "Q2_0", "Q2_K", "Q3_K", "TQ1_0", "TQ2_0"], "Q4_0")


class TensorPosition(NamedTuple):
    """What a rule may ask about a tensor and its model."""

    shape: Shape
    order: int  # among the tensors of its role
    layer: int
    layers: int
    experts: int
    grouped: bool  # GQA with four or more query heads to a KV head, so keys and values are cheap
    imatrix: bool


Rule = str | Callable[[TensorPosition], str | None]  # None leaves the mix's main format


@dataclass(frozen=True)
class Mix:
    name: str
    file_type: int
    main: Format
    rules: Mapping[str, Rule] = field(repr=False)

    @property
    def metadata(self) -> dict[str, int]:
        return {"general.file_type": self.file_type, "general.quantization_version": 2}


def _when(test: Callable[[TensorPosition], bool], format: str, otherwise: str | None = None) -> Rule:
    return lambda place: format if test(place) else otherwise


def _grouped(p: TensorPosition) -> bool:
    return p.grouped


def _early(p: TensorPosition) -> bool:
    return p.layer < p.layers // 8


def _inner(p: TensorPosition) -> bool:
    return p.layers // 8 <= p.layer < 7 * p.layers // 8


def _favoured(p: TensorPosition) -> bool:
    """The first and last eighths of the layers, and every third between."""
    return not _inner(p) or (p.layer - p.layers // 8) % 3 == 2


def _eight_experts(p: TensorPosition) -> bool:
    return p.experts == 8


def _lowest(better: str, output: str | None) -> dict[str, Rule]:
    return {
        "head": "Q5_K",
        "embedding": better,
        "v": _when(lambda p: p.grouped or p.experts >= 4, "Q4_K", better),
        "k": _when(_eight_experts, "Q4_K"),
        "o": _when(_eight_experts, "Q5_K", output),
        "down": _when(lambda p: p.order < p.layers // 8, better),
    }


def _output(otherwise: str | None = None) -> Rule:
    return _when(_eight_experts, "Q5_K", otherwise)


_IQ4: dict[str, Rule] = {
    "v": _when(_grouped, "Q5_K"),
    "o": _output(),
    "down": _when(lambda p: _early(p) and not p.imatrix, "Q5_K"),
}
_MEDIUM: dict[str, Rule] = dict.fromkeys(["v", "down"], _when(_favoured, "Q6_K"))
_EXPERTS_ONLY = _when(lambda p: math.prod(p.shape[:-2]) > 1, "MXFP4")

# The name, its number in a file's metadata, the main format, and the rule for each role that has one.
_TABLE: list[tuple[str, int, str, dict[str, Rule]]] = [
    ("F32", 0, "F32", {}),
    ("F16", 1, "F16", {}),
    ("BF16", 32, "BF16", {}),
    ("Q8_0", 7, "Q8_0", {"head": "Q8_0"}),
    ("Q6_K", 18, "Q6_K", {}),
    ("Q5_K_M", 17, "Q5_K", _MEDIUM),
    ("Q5_K_S", 16, "Q5_K", {}),
    ("Q5_1", 9, "Q5_1", {}),
    ("Q5_0", 8, "Q5_0", {"down": _when(lambda p: _early(p) and p.imatrix, "Q5_1")}),
    ("Q4_K_M", 15, "Q4_K", _MEDIUM | {"o": _output()}),
    ("Q4_K_S", 14, "Q4_K", {"v": _when(lambda p: p.order < 4, "Q5_K"), "o": _output(), "down": _when(_early, "Q5_K")}),
    ("Q4_1", 3, "Q4_1", {}),
    ("Q4_0", 2, "Q4_0", {"down": _when(lambda p: _early(p) and p.imatrix, "Q4_1")}),
    ("IQ4_NL", 25, "IQ4_NL", _IQ4),
    ("IQ4_XS", 30, "IQ4_XS", _IQ4),
    ("NVFP4", 39, "NVFP4", {"embedding": "Q4_K"}),
    ("MXFP4_MOE", 38, "Q8_0", {"head": "Q8_0"} | dict.fromkeys([*list(_ROLES)[2:], "other"], _EXPERTS_ONLY)),
    ("Q3_K_L", 13, "Q3_K", {"v": "Q5_K", "o": _when(_eight_experts, "Q3_K", "Q5_K"), "down": "Q5_K"}),
    (
        "Q3_K_M",
        12,
        "Q3_K",
        {
            "v": _when(lambda p: p.order < 2, "Q5_K", "Q4_K"),
            "o": _output("Q4_K"),
            "down": _when(lambda p: p.layer < p.layers // 16, "Q5_K", "Q4_K"),
        },
    ),
    ("Q3_K_S", 11, "Q3_K", {"o": _output()}),
    (
        "IQ3_M",
        27,
        "IQ3_S",
        {
            "v": "Q4_K",
            "o": _output("Q4_K"),
            "down": _when(lambda p: _early(p) or (_eight_experts(p) and _favoured(p)), "Q4_K"),
        },
    ),
    ("IQ3_S", 26, "IQ3_S", {"v": _when(_grouped, "Q4_K"), "o": _output()}),
    (
        "IQ3_XS",
        22,
        "IQ3_S",
        {"v": _when(_grouped, "Q4_K"), "k": "IQ3_XXS", "q": "IQ3_XXS", "o": _output()}
        | dict.fromkeys(["gate", "up"], _when(_inner, "IQ3_XXS")),
    ),
    (
        "IQ3_XXS",
        23,
        "IQ3_XXS",
        {
            "head": "Q5_K",
            "embedding": "IQ3_S",
            "v": lambda p: "Q4_K" if p.grouped else None if p.imatrix else "IQ3_S",
            "k": "IQ2_S",
            "q": "IQ2_S",
            "o": _output("IQ3_S"),
            "down": lambda p: None if p.imatrix else "Q4_K" if _early(p) else "Q3_K",
        },
    ),
    ("Q2_K", 10, "Q2_K", {"v": _when(_grouped, "Q4_K", "Q3_K"), "o": _output("Q3_K"), "down": "Q3_K"}),
    ("Q2_K_S", 21, "Q2_K", {"v": _when(_grouped, "Q4_K"), "down": _when(_early, "Q4_K")}),
    ("IQ2_M", 29, "IQ2_S", _lowest("IQ3_S", "IQ3_S")),
    ("IQ2_S", 28, "IQ2_XS", _lowest("IQ3_S", "IQ3_S")),
    ("IQ2_XS", 20, "IQ2_XS", _lowest("Q2_K", None)),
    ("IQ2_XXS", 19, "IQ2_XXS", _lowest("Q2_K", None)),
    ("IQ1_M", 31, "IQ1_M", _lowest("Q2_K", "IQ2_XXS")),
    ("IQ1_S", 24, "IQ1_S", _lowest("Q2_K", "IQ2_XXS")),
    ("Q2_0", 41, "Q2_0", {"embedding": "Q4_K"}),
    ("TQ2_0", 37, "TQ2_0", {"embedding": "Q4_K"}),
    ("TQ1_0", 36, "TQ1_0", {"embedding": "Q4_K"}),
    ("Q1_0", 40, "Q1_0", {}),
]
MIXES = {name: Mix(name, file_type, FORMATS[main], rules) for name, file_type, main, rules in _TABLE}
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}


def find_mix(name: str) -> Mix:
    """By its name, in any letter case."""
    if mix := MIXES.get(_ALIASES.get(name.upper(), name.upper())):
        return mix
    raise UnsupportedError(f"there is no type {name[:40]!r}; choose one of {', '.join(MIXES)}")


def is_quantizable(name: str, shape: Shape) -> bool:
    return len(shape) <= 3 and math.prod(shape[:-1]) > 1 and name.endswith("weight") and not _KEPT.search(name)


def fitting(format: Format, shape: Shape) -> Format:
    """The format, or its stand-in if its blocks do not divide the rows."""
    choices = format, FORMATS[_FALLBACKS.get(format.name, "F16")], FORMATS["F16"]
    return next(choice for choice in choices if shape[-1] % choice.block == 0)


def fitted(formats: Mapping[str, Format], shapes: Mapping[str, Shape]) -> dict[str, Format]:
    fit = {name: fitting(format, shapes[name]) for name, format in formats.items()}
    for (wanted, got), count in Counter((formats[name], fit[name]) for name in fit).items():
        if got is not wanted:
            log.warning("%d tensors get %s, since %s needs widths that %d divides", count, got, wanted, wanted.block)
    return fit


def warn_if_coarse(formats: Iterable[Format]) -> None:
    if any(format.name.startswith(("IQ1", "IQ2")) for format in formats):
        log.warning("IQ1 and IQ2 formats are poor without an importance matrix; make one with `puna imatrix`")


def layer_of(name: str) -> int:
    return int(found[1]) if (found := re.match(r"blk\.(\d{1,9})\.", name)) else -1


def role_of(name: str) -> str:
    return next((role for role, pattern in _ROLES.items() if re.search(pattern, name)), "other")


def choose(mix: Mix, shapes: Mapping[str, Shape], metadata: Metadata, imatrix: bool) -> dict[str, Format]:
    """The mix's format for each tensor that may be quantized, whether or not it fits the tensor."""
    names = sorted((name for name in shapes if is_quantizable(name, shapes[name])), key=lambda n: (layer_of(n), n))
    if not mix.main.quantized:
        return dict.fromkeys(names, mix.main)
    model = _Model(metadata)
    seen = Counter[str]()
    chosen = {}
    values = sum(role_of(name) == "v" for name in shapes)
    for name in names:
        role = "head" if role_of(name) == "embedding" and "output.weight" not in shapes else role_of(name)
        order = seen[role]
        layers = values if role == "v" else model.layers
        layer = layer_of(name) if model.experts > 1 and role != "v" else order
        place = TensorPosition(shapes[name], order, layer, layers, model.experts, model.grouped, imatrix)
        chosen[name] = FORMATS[_format(mix, role, place, model.large)]
        seen[role] += 1
    return chosen


def _format(mix: Mix, role: str, place: TensorPosition, large: bool) -> str:
    if role == "head" and place.shape[-1] % mix.main.block:
        return "Q8_0"
    rule = mix.rules.get(role, "Q6_K" if role == "head" else None)
    format = (rule(place) if callable(rule) else rule) or mix.main.name
    if mix.main.name.startswith(("IQ1", "IQ2")) or mix.name == "MXFP4_MOE":
        return format
    # Keys and values are a tiny part of these two kinds of model.
    if role in ("k", "v") and _eight_experts(place):
        return "Q8_0"
    return "Q5_K" if role == "v" and large and format in ("Q3_K", "Q4_K") else format


class _Model:
    def __init__(self, metadata: Metadata) -> None:
        architecture = metadata.text("general.architecture")

        def first(key: str, default: int = 0) -> int:
            """Some models state a number for each layer."""
            key = f"{architecture}.{key}"
            if key not in metadata or isinstance(metadata[key], int):
                return metadata.integer(key, default, low=0)
            return int(next(iter(metadata.integers(key, low=0)), default))

        heads = first("attention.head_count")
        key_heads = first("attention.head_count_kv", heads)
        self.layers = first("block_count")
        self.experts = first("expert_count")
        self.grouped = 0 < 4 * key_heads <= heads
        self.large = self.layers == 80 and (architecture == "qwen2" or (architecture == "llama" and heads != key_heads))
