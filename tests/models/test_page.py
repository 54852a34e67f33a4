"""docs/families.md matches the table of tiny models."""

from pathlib import Path

from support import families_page
from support.variants import discover


def test_the_page_is_current():
    assert families_page.PAGE.read_text(encoding="utf-8") == families_page.render(), families_page.__doc__


def test_what_the_page_claims_is_backed():
    tests = "".join(path.read_text(encoding="utf-8") for path in Path(__file__).parent.glob("test_*.py"))
    for name, variant in discover().items():
        assert variant.real in tests, name
        assert variant.oracle == "both" or variant.departure, name
