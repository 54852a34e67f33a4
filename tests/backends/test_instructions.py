"""What can be known of a target on a machine that cannot run it."""

import re
from dataclasses import replace

import pytest
from support import relative_error
from support.kernels import SAMPLER, results, routines, tolerance

from puna.backends.cpu import CpuBackend, dots
from puna.backends.cpu.target import TARGETS, supported
from puna.backends.reference import ReferenceBackend
from puna.kernels.form import ADDRESS, I32, U32
from puna.kernels.language import call, local, trace
from puna.kernels.native import Processor, assembly, compile_object, host

pytestmark = pytest.mark.skipif(host().architecture != "x86_64", reason="written for x86 machines")

LINUX, ARM_LINUX = "x86_64-pc-linux-musl", "aarch64-unknown-linux-gnu"
MACOS, WINDOWS, ARM_WINDOWS = "arm64-apple-darwin23.0.0", "x86_64-pc-windows-msvc", "aarch64-pc-windows-msvc"
SPREAD = ["MatMul Q4_0", "Attention q4_0 cache", "Map erf", SAMPLER]


def kernels(name, triple, cases):
    """The traced kernels of some cases, for a processor that has just what the target needs."""
    core, baseline = ("x86-64", set()) if triple.startswith("x86") else ("generic", {"neon", "fp-armv8"})
    target, needed = routines(name, Processor(triple, core, TARGETS[name].needs | baseline), cases)
    return [(routine.trace(target), target.processor) for routine in needed]


def called(text):
    """The functions that assembly calls by name, or whose address it takes for a call."""
    names = re.findall(r"^\s(?:callq?\s+|bl\s+|jmp\s+|b\s+|movabsq\s+\$)([\w.@]+)", text, re.MULTILINE)
    return {name for name in names if not name[0].isdigit() and f"\n{name}:" not in text}


@pytest.mark.parametrize(
    ("name", "triple", "instruction"),
    [
        ("avx512-vnni", LINUX, r"vpdpbusd\s.*%zmm"),
        ("avx512", LINUX, r"vpmaddubsw\s.*%zmm"),
        ("avx-vnni", LINUX, r"\{vex\}\s+vpdpbusd\s.*%ymm"),
        ("avx2", LINUX, r"vpmaddubsw\s.*%ymm"),
        ("portable", LINUX, r"\spmullw\s"),
        ("neon-i8mm", ARM_LINUX, r"\ssmmla\s"),
        ("neon-dotprod", ARM_LINUX, r"\ssdot\s"),
        ("portable", ARM_LINUX, r"\s(mul|mla)\s+v\d+\.8h"),
    ],
)
def test_the_real_instruction_is_used_and_nothing_outside_is_called(name, triple, instruction):
    texts = [assembly(*kernel) for kernel in kernels(name, triple, SPREAD)]
    assert any(re.search(instruction, text) for text in texts)
    assert set().union(*map(called, texts)) == set()


@pytest.mark.parametrize(
    ("name", "triple", "magic", "allowed"),
    [
        ("neon-i8mm", MACOS, b"\xcf\xfa\xed\xfe", set()),
        ("avx2", WINDOWS, b"\x64\x86", {"__chkstk"}),
        ("neon-dotprod", ARM_WINDOWS, b"\x64\xaa", {"__chkstk"}),
    ],
    ids=[MACOS, WINDOWS, ARM_WINDOWS],
)
def test_kernels_compile_for_other_systems(name, triple, magic, allowed):
    for kernel in kernels(name, triple, SPREAD):
        code = compile_object(*kernel)
        assert code.startswith(magic)
        assert b".pdata" not in code  # unwind tables, which LLVM's loader for Windows cannot always place
        assert called(assembly(*kernel)) <= allowed


def test_a_frame_over_a_page_is_probed_on_windows():
    def large(place):
        numbers = local(I32, 5000)
        call(place, numbers)

    assert called(assembly(trace(large, [ADDRESS]), Processor(WINDOWS, "x86-64", frozenset()))) == {"__chkstk"}


def vpdpbusd(total, w, x):
    """As Intel's manual has it: each lane gains four products of an unsigned byte and a signed one."""
    for byte in range(4):
        total = total + (w.view(U32) >> 8 * byte & 255).view(I32) * (x.view(I32) << 24 - 8 * byte >> 24)
    return total


@pytest.mark.parametrize("name", ["avx512-vnni", "avx-vnni"])
@pytest.mark.parametrize("case", ["MatMul Q8_0", "MatMul Q4_1"])
def test_vnni_kernels_match_the_reference_with_the_instruction_emulated(name, case):
    # A triple other than the host's turns off the pinning of registers, which may be too narrow here.
    lesser = next(target.processor for target in supported() if target.lanes <= 8 and "vnni" not in target.name)
    dot = dots.Stepwise(vpdpbusd, TARGETS[name].dot.signed)
    target = replace(TARGETS[name], name=f"emulated {name}", dot=dot, processor=replace(lesser, triple=LINUX))
    for actual, expected in zip(results(case, CpuBackend(target, threads=2)), results(case, ReferenceBackend())):
        assert relative_error(actual, expected) <= tolerance(case)
