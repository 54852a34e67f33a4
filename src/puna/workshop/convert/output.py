"""Gives a converted model's tensors their formats, and encodes each as it is written."""

import re
from pathlib import Path
from typing import Any

from puna.gguf import Metadata
from puna.gguf.lazy_tensor import LazyTensor
from puna.gguf.writer import Progress, write_file
from puna.quant import FORMATS, Format
from puna.workshop.quantize import mixes
from puna.workshop.quantize.encoders import WeightEncoder
from puna.workshop.quantize.mixes import Mix
from puna.workshop.quantize.tensors import Recoder

# Small matrices that llama.cpp keeps in F32, as it does the kernels of convolutions. Some of its operations need it.
_ALWAYS_F32 = re.compile(
    r"(_norm|attn\.pos_[hw]|ffn_gate_inp(_shexp)?|position_embd|token_types|ssm_conv1d(_[qkv])?|shortconv\.conv"
    r"|altup_(correct|predict)_coef|time_mix_(first|lerp_fused|w[12]|decay_w[12]))\.weight$"
)


def write(
    out: Path,
    architecture: str,
    metadata: dict[str, Any],
    tensors: dict[str, LazyTensor],
    mix: Mix,
    progress: Progress | None,
) -> None:
    """Write the file whole or not at all. Tensors that the checkpoint holds in a GGUF format stay in it."""
    metadata = {"general.architecture": architecture} | mix.metadata | metadata
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    formats = {name: _float_format(name, shapes[name], mix) for name, tensor in tensors.items() if not tensor.encoded}
    chosen = mixes.choose(mix, shapes, Metadata(metadata), imatrix=False)
    formats |= mixes.fitted({name: chosen[name] for name in formats if name in chosen}, shapes)
    mixes.warn_if_coarse(formats.values())
    with WeightEncoder(guessed_importance=True) as encoder:
        write_file(out, metadata, tensors | Recoder(tensors, None, encoder).recoded(formats, architecture), progress)


def _float_format(name: str, shape: tuple[int, ...], mix: Mix) -> Format:
    """For a tensor that the mix leaves alone."""
    if len(shape) not in (2, 3) or not name.endswith(".weight") or _ALWAYS_F32.search(name):
        return FORMATS["F32"]
    return FORMATS["F16"] if mix.main.quantized else mix.main
