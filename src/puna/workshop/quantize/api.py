"""Writing a model again in smaller formats."""

import os
from collections.abc import Mapping
from pathlib import Path

from puna.errors import RequestError
from puna.gguf.writer import Progress
from puna.models.model_file import read_model
from puna.options.loading import Settings
from puna.store import locate
from puna.validation import Flag, Positive, check_callback, check_each, check_optional_paths, checked
from puna.workshop.quantize import quantizer
from puna.workshop.quantize.mixes import find_mix
from puna.workshop.quantize.quantizer import Quantization


def quantize(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str] | None,
    type: str | None = None,
    *,
    size: int | None = None,
    imatrix: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, str] | None = None,
    pure: bool = False,
    requantize: bool = False,
    dry_run: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
    measuring: Progress | None = None,
) -> Quantization:
    """Write a model to `out` as a mix such as "Q4_K_M", or in the formats that diverge least within `size` bytes.

    `imatrix` is the path of an importance matrix. `overrides` gives formats to the matrices in whose names regular
    expressions are found. `pure` gives all others the mix's main format. `requantize` allows weights that are already
    quantized. A `dry_run` writes nothing, and needs no `out`. `progress` is called with bytes done and their total,
    and before that, for a `size`, `measuring` with the sensitivity measurements done and their total.
    """
    check_optional_paths(out=out, imatrix=imatrix)
    check_each(str | None, type=type)
    check_each(Flag, pure=pure, requantize=requantize, dry_run=dry_run)
    check_callback(measuring, "measuring")
    if (type is None) == (size is None):
        raise RequestError("give either a type, such as Q4_K_M, or a size")
    if pure and type is None:
        raise RequestError("pure has no use with a size; leave out one or the other")
    if out is None and not dry_run:
        raise RequestError("name the file to write, or ask for a dry run")
    options = quantizer.QuantizeOptions(
        mix=None if type is None else find_mix(type),
        size=checked([size], list[Positive | None], "size")[0],
        imatrix=None if imatrix is None else Path(imatrix),
        overrides=checked(overrides or {}, dict[str, str], "overrides"),
        pure=pure,
        requantize=requantize,
        threads=checked({"threads": threads}, Settings, "setting").threads,
    )
    source = read_model(locate(model, progress))
    return quantizer.quantize(source, None if dry_run or out is None else Path(out), options, progress, measuring)
