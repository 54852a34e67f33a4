"""The per-tensor scales that multiply whole matrices, as in NVFP4."""

import numpy as np
import pytest
from support.edits import agrees, arrays
from support.tiny import tiny


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_scale_for_each_matrix_and_each_expert_multiplies_its_weights(device):
    """As in NVFP4 files. Dividing the weights by the scales must leave the model as transformers has it."""
    model = tiny("qwen2moe")
    rng = np.random.default_rng(0)
    edits = {}
    for name, weights in arrays(model.gguf).items():
        if name.startswith("blk.") and weights.ndim > 1 and "gate_inp" not in name:
            scales = rng.uniform(0.2, 5, weights.shape[:-2] or 1)
            stem = name.removesuffix("weight")
            edits[name] = weights / scales.reshape(*weights.shape[:-2], 1, 1)
            edits[f"{stem}scale"] = scales
            edits[f"{stem}input_scale"] = scales
    assert any(name.endswith("_exps.scale") for name in edits)
    assert agrees(model, tensors=edits, device=device)
