"""Writing a model again in smaller formats."""

from collections.abc import Mapping
from pathlib import Path

from puna import gguf
from puna.api.loading import Name, Progress
from puna.engine.options import checked
from puna.engine.settings import Positive, Settings
from puna.errors import RequestError
from puna.store import locate
from puna.tools.arguments import checking_arguments
from puna.tools.quantizing import job
from puna.tools.quantizing.job import Quantization
from puna.tools.quantizing.mixes import find_mix

__all__ = ["Quantization", "quantize"]


@checking_arguments
def quantize(
    model: Name,
    out: Name | None,
    type: str | None = None,
    *,
    size: int | None = None,
    imatrix: Name | None = None,
    overrides: Mapping[str, str] | None = None,
    pure: bool = False,
    requantize: bool = False,
    dry_run: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
    measuring: Progress | None = None,
) -> Quantization:
    """Write a model to `out` as a mix such as "Q4_K_M", or in the formats that harm it least within `size` bytes.

    `imatrix` is the path of an importance matrix. `overrides` gives formats to the matrices in whose names regular
    expressions are found. `pure` gives all others the mix's main format. `requantize` allows weights that are already
    quantized. A `dry_run` writes nothing, and needs no `out`. `progress` is called with bytes done and their total,
    and before that, for a `size`, `measuring` with the readings of a short text that are done and their total.
    """
    if (type is None) == (size is None):
        raise RequestError("give either a type, such as Q4_K_M, or a size")
    if pure and type is None:
        raise RequestError("pure has no use with a size; leave out one or the other")
    if out is None and not dry_run:
        raise RequestError("name the file to write, or ask for a dry run")
    request = job.Request(
        mix=None if type is None else find_mix(type),
        size=checked([size], list[Positive | None], "size")[0],
        imatrix=None if imatrix is None else Path(imatrix),
        overrides=checked(overrides or {}, dict[str, str], "overrides"),
        pure=pure,
        requantize=requantize,
        threads=checked({"threads": threads}, Settings, "setting").threads,
    )
    source = gguf.read(locate(model, progress))
    return job.quantize(source, None if dry_run or out is None else Path(out), request, progress, measuring)
