"""Each mix's formats, against those that llama-quantize plans."""

import numpy as np
import pytest
from support import llama_cpp
from support.sweeps import sweep

import puna
from puna.gguf import imatrix_file
from puna.gguf.lazy_tensor import LazyTensor
from puna.gguf.writer import write_file
from puna.workshop.quantize.mixes import MIXES

ATTENTION = ["attn_q", "attn_k", "attn_v", "attn_output"]
MLP = ["ffn_gate", "ffn_up", "ffn_down"]


def skeleton(path, layers=17, key_heads=8, experts=0, width=256, tied=False, attention=ATTENTION):
    """A file with the names and settings of a model. Neither engine needs the shapes to agree with those."""
    parts = dict.fromkeys([*attention, "ffn_gate_inp"], (2, width)) | {"attn_norm": (width,)}
    parts |= {f"{name}{'_shexp' * bool(experts)}": (2, width) for name in MLP}
    parts |= {f"{name}_exps": (experts, 2, width) for name in MLP if experts}
    shapes = {f"blk.{layer}.{name}.weight": shape for layer in range(layers) for name, shape in parts.items()}
    shapes |= {f"{name}.weight": (2, width) for name in ["token_embd", "output"][: 2 - tied]}
    settings = {"block_count": layers, "context_length": 64, "embedding_length": 256, "feed_forward_length": 256}
    settings |= {"expert_count": experts, "expert_used_count": min(experts, 2), "vocab_size": 2}
    settings |= {"attention.head_count": 8, "attention.head_count_kv": key_heads}
    metadata = {f"llama.{key}": value for key, value in settings.items()}
    metadata |= {"general.architecture": "llama", "llama.attention.layer_norm_rms_epsilon": 1e-5}
    write_file(path, metadata, {n: LazyTensor(s, lambda s=s: np.zeros(s, np.float32)) for n, s in shapes.items()})
    return path


@pytest.mark.parametrize(
    ("model", "weighted"),
    sweep(
        [
            ({}, False),
            ({"tied": True, "attention": ["attn_qkv", "attn_output"]}, True),
            ({"layers": 80, "key_heads": 2}, False),
            ({"experts": 8}, True),
            ({"experts": 4}, False),
            ({"width": 96, "key_heads": 1}, True),
        ],
        every=3,
    ),
    ids=str,
)
def test_formats_are_those_of_llama_cpp(model, weighted, tmp_path):
    path = skeleton(tmp_path / "model.gguf", **model)
    imatrix = tmp_path / "imatrix.gguf" if weighted else None
    if imatrix:
        entry = imatrix_file.Entry(np.ones((1, model.get("width", 256)), np.float32), np.ones(1, np.float32))
        imatrix_file.write(imatrix, imatrix_file.Imatrix({"blk.0.attn_output.weight": entry}, ["text"], 1, 1))
    # llama-quantize offers no NVFP4, conda-forge's lacks Q2_0, and it has no stand-in for Q1_0.
    for type in sorted(MIXES.keys() - {"NVFP4", "Q2_0", "F32", "Q1_0" if "width" in model else ""}):
        planned = puna.quantize(path, None, type, imatrix=imatrix, dry_run=True).tensors
        changed = {name: change.after for name, change in planned.items() if change.after != change.before}
        assert changed == llama_cpp.planned_formats(path, type, imatrix), type
