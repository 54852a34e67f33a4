import numpy as np
import pytest
from support import relative_error
from support.edits import loaded_with
from support.tiny import tiny

from puna.gguf import read


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_scale_for_each_matrix_and_each_expert_multiplies_its_weights(device):
    """As in NVFP4 files. Dividing the weights by the scales must leave the model as transformers has it."""
    model, rng, edits = tiny("qwen2moe"), np.random.default_rng(0), {}
    for name, tensor in read(model.gguf).tensors.items():
        if name.startswith("blk.") and len(tensor.shape) > 1 and "gate_inp" not in name:
            scales = rng.uniform(0.2, 5, tensor.shape[:-2] or 1)
            stem, weights = name.removesuffix("weight"), tensor.format.decode(tensor.data).reshape(tensor.shape)
            edits[name] = weights / scales.reshape(*tensor.shape[:-2], 1, 1)
            edits[f"{stem}scale"], edits[f"{stem}input_scale"] = scales, scales
    assert any(name.endswith("_exps.scale") for name in edits)
    with loaded_with(model.gguf, tensors=edits, device=device) as loaded:
        assert relative_error(loaded.logits(model.tokens), model.expected) < 1e-3
