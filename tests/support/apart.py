"""Libraries that would call other hosts run only in the isolation that benchmarks/isolation.py makes."""

import pytest
from isolation import isolated


def require_isolation(selection):
    if not isolated():
        reason = f"these run only in isolation: python benchmarks/isolation.py pytest {selection}"
        pytest.skip(reason, allow_module_level=True)
