"""What a checkpoint's files say about how its weights are quantized. Whatever is not known here is refused by name."""

from dataclasses import dataclass, field
from typing import Any

from puna.errors import UnsupportedError
from puna.models.settings import Count, JsonConfig

_MODELOPT_ALGORITHMS = {"FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION", None}
_COMPRESSED_FORMATS = {
    *("float-quantized", "naive-quantized", "mxfp8-quantized"),
    *("mxfp4-pack-quantized", "nvfp4-pack-quantized", "mixed-precision"),
}


@dataclass(frozen=True)
class QuantizationScheme:
    """Tensors say the rest by their names, types and shapes."""

    blocks: list[tuple[int, int]] = field(default_factory=list)  # the rows and columns that may share an FP8 scale


def read_scheme(config: JsonConfig) -> QuantizationScheme | None:
    """None unless some weights have scales beside them. gpt-oss's are left to its own converter."""
    stated = config.section("quantization_config")
    beside = JsonConfig.read(config.path.with_name("hf_quant_config.json"), optional=True).section("quantization")
    if "quantization_config" not in config and not beside.values:
        return None
    method = stated.get("quant_method", str, "modelopt" if beside.values or "quant_algo" in stated else "")
    match method.lower():
        case "mxfp4":
            return None
        case "fp8" | "fbgemm_fp8":
            block = stated.get("weight_block_size", tuple[Count, Count], None)
            return QuantizationScheme([block] if block else [])
        case "modelopt":
            _check_modelopt(stated)
            _check_modelopt(beside)
            return QuantizationScheme()
        case "compressed-tensors":
            return _compressed(stated)
    raise _unknown(stated, f"the method {method[:80]!r}" if method else "no stated method")


def _check_modelopt(stated: JsonConfig) -> None:
    for part in [stated, *_sections(stated, "quantized_layers")]:
        if (algorithm := part.get("quant_algo", str, None)) not in _MODELOPT_ALGORITHMS:
            raise _unknown(stated, f"ModelOpt's {algorithm[:80]!r}")


def _compressed(stated: JsonConfig) -> QuantizationScheme:
    if stated.section("transform_config").values:
        raise _unknown(stated, "a transform_config")
    if (sparsity := stated.section("sparsity_config").get("format", str, "dense")) != "dense":
        raise _unknown(stated, f"the sparsity format {sparsity[:80]!r}")
    groups = _sections(stated, "config_groups")
    blocks = []
    for part in [stated, *groups]:
        if (format := part.get("format", str, stated.get("format", str))) not in _COMPRESSED_FORMATS:
            raise _unknown(stated, f"the compressed-tensors format {format[:80]!r}")
    for weights in (group.section("weights") for group in groups if "weights" in group):
        kind = weights.get("type", str, "int")
        bits = weights.count("num_bits")
        if kind != "float" or bits not in (4, 8):
            raise _unknown(stated, f"{bits}-bit {kind[:80]!r} values")
        if not weights.get("symmetric", bool, True):
            raise _unknown(stated, "zero points")
        if "block_structure" in weights:
            blocks.append(weights.get("block_structure", tuple[Count, Count]))
        elif bits == 8 and weights.get("strategy", str, "") == "group":
            blocks.append((1, weights.count("group_size")))
    return QuantizationScheme(blocks)


def _sections(stated: JsonConfig, key: str) -> list[JsonConfig]:
    return [JsonConfig(stated.path, values) for values in stated.get(key, dict[str, dict[str, Any]], {}).values()]


def _unknown(stated: JsonConfig, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{stated.path} describes weights quantized with {what}, but puna converts only FP8, MXFP4 and NVFP4;"
        " use the original model or a GGUF file"
    )
