import numpy as np
import pytest

from puna.errors import ModelFileError
from puna.gguf import Metadata

METADATA = Metadata(
    {
        "count": np.uint32(4),
        "scale": 0.5,
        "nan": float("nan"),
        "flag": True,
        "name": "llama",
        "names": ["a", "b"],
        "counts": [1, 2],
        "scales": np.array([0.5, np.nan, 1]),
        "huge": np.array([2**63], np.uint64),
        "nested": [[1], [2, 3]],
        "empty": np.zeros(0, np.float32),
    }
)


def test_getters_give_values_and_defaults():
    assert METADATA.integer("count", low=4, high=4) == METADATA.number("count") == 4
    assert (METADATA.flag("flag"), METADATA.text("name"), METADATA.texts("names")) == (True, "llama", ["a", "b"])
    assert METADATA.integers("counts").tolist() == METADATA.numbers("counts").tolist() == [1, 2]
    assert METADATA.integers("empty").size == 0
    assert METADATA.integer("absent", None) is None
    assert METADATA.text("absent", "") == ""


@pytest.mark.parametrize(
    ("getter", "key", "bounds"),
    [
        ("integer", "absent", {}),
        ("integer", "scale", {}),
        ("integer", "flag", {}),
        ("integer", "counts", {}),
        ("integer", "count", {"low": 5}),
        ("number", "scale", {"high": 0.25}),
        ("number", "nan", {}),
        ("flag", "count", {}),
        ("text", "names", {}),
        ("texts", "counts", {}),
        ("texts", "name", {}),
        ("integers", "scales", {}),
        ("integers", "names", {}),
        ("integers", "nested", {}),
        ("integers", "huge", {}),
        ("integers", "counts", {"high": 1}),
        ("numbers", "scales", {}),
    ],
)
def test_a_wrong_value_names_its_key(getter, key, bounds):
    with pytest.raises(ModelFileError, match=key):
        getattr(METADATA, getter)(key, **bounds)
