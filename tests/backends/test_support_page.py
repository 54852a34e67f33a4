import runpy
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def test_the_page_is_current(capsys):
    runpy.run_path(str(DOCS / "operations.py"), run_name="__main__")
    page = (DOCS / "operations.md").read_text()
    assert capsys.readouterr().out == page, "run: python docs/operations.py > docs/operations.md"
