"""Prints operations.md from the table of cases: python docs/operations.py > docs/operations.md"""

from collections import defaultdict

from puna.backends.cases import CASES, CompiledCase
from puna.backends.cpu.lowering import lower
from puna.backends.gpu.lowering import lower as gpu_lower
from puna.backends.reference import ReferenceBackend
from puna.backends.reference.operations import compute
from puna.quant import FORMATS

# The function with which each back end registers its operations.
BACKENDS = {"reference": compute, "cpu": lower, "gpu": gpu_lower}

INTRODUCTION = """\
# Operations and formats

What each back end runs. `python docs/operations.py > docs/operations.md` writes this page from the table of cases in
`src/puna/backends/cases`. The tests check every case against the reference back end, and `puna bench --ops` times them.
Sampling has tests of its own.
"""


def runs(backend, case):
    missing = backend.dispatch(object)
    graph = CompiledCase(case, ReferenceBackend()).graph
    return all(backend.dispatch(type(value.op)) is not missing for value in graph.values)


def support(backend, cases):
    answers = {runs(backend, case) for case in cases}
    return "yes" if answers == {True} else "in part" if True in answers else "no"


def format_row(name, format):
    cases = [case for case in CASES if case.variant == name]
    cells = [", ".join(dict.fromkeys(c.operation for c in cases if runs(b, c))) for b in BACKENDS.values()]
    return [name, f"{8 * format.size / format.block:.2f}", *(cell or "no" for cell in cells)]


def print_table(title, columns, rows):
    print(f"\n## {title}\n")
    for row in (columns, ["---"] * len(columns), *rows):
        print(f"| {' | '.join(row)} |")


def main():
    by_operation = defaultdict(list)
    for case in CASES:
        by_operation[case.operation].append(case)
    print(INTRODUCTION, end="")
    rows = [[name, *(support(b, by_operation[name]) for b in BACKENDS.values())] for name in sorted(by_operation)]
    print_table("Operations", ["Operation", *BACKENDS], rows)
    print_table("Weight formats", ["Format", "Bits a weight", *BACKENDS], map(format_row, FORMATS, FORMATS.values()))


if __name__ == "__main__":
    main()
