"""Reads a LoRA adapter as the PEFT library saves it."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from puna.errors import ModelFileError, UnsupportedError
from puna.gguf.lazy_tensor import Array, LazyTensor
from puna.models.settings import Count, JsonConfig, Real
from puna.workshop.convert.folder import declared_shards, read_safetensors

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"

# Any other setting that is switched on asks for a variant of LoRA, such as DoRA, and is refused by its name.
_UNDERSTOOD = re.compile(
    r"peft_(type|version)|task_type|auto_mapping|base_model_name_or_path|revision|inference_mode|r|lora_(alpha|dropout)"
    r"|(target|exclude)_modules|target_parameters|layers_(to_transform|pattern)|(rank|alpha)_pattern|use_rslora|bias"
    r"|fan_in_fan_out|init_lora_weights|(eva|megatron|runtime)_config|megatron_core|qalora_group_size"
    r"|ensure_weight_tying|merge_weights"
)
# The other ways to start training change the base model's weights too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+?)((?:\.base_layer)*)\.lora_(embedding_)?([AB])(?:\.weight)?")
_FUSED_EXPERTS = ("down_proj", "up_proj", "gate_up_proj")  # PEFT nests their adapters, the first outermost
_EXPERTS_INPUT_FIRST = ("gpt_oss", "llama4")
_MOST_BRANCHES = 4  # in a pattern, which bounds the time that it takes to match


@dataclass(frozen=True)
class LoraDelta:
    """A weight, as its checkpoint holds it, gains the matrix product of two factors."""

    shape: tuple[int, ...]
    rank: int
    factors: Callable[[], tuple[Array, Array]]


def is_adapter(folder: Path) -> bool:
    """A model into which an adapter was merged may still have that adapter's files beside its own."""
    return (folder / CONFIG).is_file() and not (folder / declared_shards(folder)[0]).exists()


def read_settings(folder: Path) -> JsonConfig:
    settings = JsonConfig.read(folder / CONFIG)
    settings.require(peft_type="LORA", bias="none")
    refused = [key for key, value in settings.values.items() if value and not _UNDERSTOOD.fullmatch(key)]
    if settings.values.get("init_lora_weights", True) not in _PLAIN_STARTS:
        refused.append(f"init_lora_weights to {settings.values['init_lora_weights']}")
    if refused:
        raise UnsupportedError(
            f"{settings.path} sets {refused[0][:80]}, which plain LoRA cannot express;"
            " merge it with PEFT's merge_and_unload, and convert that model"
        )
    return settings


def read_changes(settings: JsonConfig, base: JsonConfig) -> dict[str, LoraDelta]:
    """By the name that transformers gives each weight."""
    pairs, tables = _pairs(settings)
    rank_of = _by_pattern(settings, "rank_pattern", Count, settings.count("r"))
    alpha_of = _by_pattern(settings, "alpha_pattern", Real, settings.get("lora_alpha", Real))
    experts = {key: pair for key, pair in pairs.items() if re.search(r"\.experts\.\w+_proj$", key)}
    experts_flipped = bool(experts) and _experts_flipped(experts, base)
    changes = {}
    for key, (a, b) in pairs.items():
        rank = rank_of(key)
        fused = key in experts
        if a.shape[0] != b.shape[1] or (a.shape[0] % rank if fused else a.shape[0] != rank):
            raise ModelFileError(f"the factors of {key[:200]!r} are not of rank {rank}, against {settings.path}")
        scale = alpha_of(key) / (math.sqrt(rank) if settings.get("use_rslora", bool, False) else rank)
        flipped = experts_flipped if fused else key in tables or _is_convolution(key, base)
        changes[key if fused else f"{key}.weight"] = _change(a, b, rank, scale, fused, flipped)
    return changes


def _pairs(settings: JsonConfig) -> tuple[dict[str, tuple[LazyTensor, LazyTensor]], set[str]]:
    """A and B for each module or fused weight, and which of those are embeddings."""
    path = settings.path.with_name(WEIGHTS)
    tables = set()
    halves: dict[str, dict[str, LazyTensor]] = defaultdict(dict)
    for name, (tensor, _) in read_safetensors(path).items():
        if (found := _FACTOR.fullmatch(name)) and len(tensor.shape) == 2:
            key, nesting, is_table, half = found.groups()
            if key.endswith(".experts"):
                key += "." + _fused_parameter(settings, nesting.count("."))
            halves[key][half] = tensor
            tables |= {key} if is_table else set()
        elif not name.endswith(".base_layer.weight"):  # PEFT saves the unchanged embeddings beside their adapter
            raise UnsupportedError(f"{path} holds {name[:200]!r}, which is no factor of a LoRA; merge it with PEFT")
    if not halves or any(len(pair) < 2 for pair in halves.values()):
        raise ModelFileError(f"{path} does not hold whole pairs of LoRA factors; download it again")
    return {key: (pair["A"], pair["B"]) for key, pair in halves.items()}, tables


def _by_pattern(settings: JsonConfig, key: str, kind: Any, default: Any) -> Callable[[str], Any]:
    """The value of the first regular expression that matches the end of a module's name."""
    patterns = []
    for pattern, value in settings.get(key, dict[str, kind], {}).items():
        if len(re.findall(r"[(*+?{]", pattern)) > _MOST_BRANCHES or re.search(r"\)[*+{]", pattern):
            raise UnsupportedError(f"{settings.path} has too intricate a pattern in {key}; list the modules' names")
        try:
            patterns.append((re.compile(rf"(.*\.)?({pattern})"), value))
        except (re.error, OverflowError) as error:
            raise ModelFileError(f"{settings.path} has a bad pattern in {key}: {error}") from error
    return lambda name: next((value for pattern, value in patterns if pattern.fullmatch(name[-100:])), default)


def _fused_parameter(settings: JsonConfig, depth: int) -> str:
    targets = {target.rpartition(".")[2] for target in settings.get("target_parameters", list[str], [])}
    nested = [name for name in _FUSED_EXPERTS if name in targets]
    if depth >= len(nested):
        raise UnsupportedError(f"the target_parameters in {settings.path} are not among {', '.join(_FUSED_EXPERTS)}")
    return nested[depth]


def _is_convolution(module: str, base: JsonConfig) -> bool:
    """GPT-2 stores its matrices transposed. PEFT's `fan_in_fan_out` says so only of the last layer that it met."""
    return base.get("model_type", str, "") == "gpt2" and bool(re.search(r"\.c_(attn|proj|fc)$", module))


def _experts_flipped(pairs: dict[str, tuple[LazyTensor, LazyTensor]], base: JsonConfig) -> bool:
    """Whether B A is the transpose of a fused weight. PEFT's versions differ in this, so the shapes must tell."""
    width = (base.section("text_config") if "text_config" in base else base).count("hidden_size")
    input_first = base.get("model_type", str, "").startswith(_EXPERTS_INPUT_FIRST)
    for name, (a, b) in pairs.items():
        if a.shape[1] != b.shape[0]:
            outer = b.shape[0] if name.endswith("down_proj") else a.shape[1]
            return (outer != width) != input_first
    return input_first


def _change(a: LazyTensor, b: LazyTensor, rank: int, scale: float, fused: bool, flipped: bool) -> LoraDelta:
    stack = (a.shape[0] // rank,) if fused else ()
    sides = (b.shape[0], a.shape[1])

    def factors() -> tuple[Array, Array]:
        right = a.load().astype(np.float32).reshape(*stack, rank, -1)
        left = b.load().astype(np.float32) * scale
        if not (np.isfinite(left).all() and np.isfinite(right).all()):
            raise ModelFileError("the adapter has values that are not finite; train or download it again")
        if fused:
            left = left.reshape(-1, rank, *stack).transpose(2, 0, 1)
        return (right.swapaxes(-1, -2), left.swapaxes(-1, -2)) if flipped else (left, right)

    return LoraDelta((*stack, *(sides[::-1] if flipped else sides)), rank, factors)
