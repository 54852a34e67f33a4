"""What can be known of a target on a machine that cannot run it."""

import ctypes
import re
from dataclasses import replace

import numpy as np
import pytest
from support import relative_error
from support.kernels import SAMPLER, results, routines, tolerance
from support.sweeps import sweep

from puna.backends.cpu import CpuBackend, dot_products, lookups
from puna.backends.cpu.target import TARGETS, supported
from puna.backends.reference import ReferenceBackend
from puna.kernels.ir import ADDRESS, I32, U16, U32, Deferred
from puna.kernels.language import call, gather, local, trace
from puna.kernels.native import Processor, assembly, compile_object, host, load_object
from puna.kernels.values import Pointer
from puna.quant import codebook

pytestmark = pytest.mark.skipif(host().architecture != "x86_64", reason="written for x86 machines")

LINUX = "x86_64-pc-linux-musl"
ARM_LINUX = "aarch64-unknown-linux-gnu"
MACOS = "arm64-apple-darwin23.0.0"
WINDOWS = "x86_64-pc-windows-msvc"
ARM_WINDOWS = "aarch64-pc-windows-msvc"
SPREAD = ["MatMul Q4_0", "Attention q4_0 cache", "Elementwise erf", SAMPLER]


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
    sweep(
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
        every=3,
    ),
)
def test_the_real_instruction_is_used_and_nothing_outside_is_called(name, triple, instruction):
    texts = [assembly(*kernel) for kernel in kernels(name, triple, SPREAD)]
    assert any(re.search(instruction, text) for text in texts)
    assert set().union(*map(called, texts)) == set()


@pytest.mark.slow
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


def test_no_vector_is_spilled_across_a_cache_line():
    texts = [assembly(*kernel) for kernel in kernels("avx2", LINUX, ["MatMul Q6_K"])]
    spills = [line for text in texts for line in text.splitlines() if re.search(r"%ymm.*\(%rsp\)", line)]
    assert spills and not [line for line in spills if re.search(r"vmovups|vmovdqu", line)]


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


def emulated(name):
    # A triple other than the host's turns off the pinning of registers, which may be too narrow here.
    lesser = next(target.processor for target in supported() if target.lanes <= 8 and "vnni" not in target.name)
    dot = dot_products.Stepwise(vpdpbusd, TARGETS[name].dot.signed)
    return replace(TARGETS[name], name=f"emulated {name}", dot=dot, processor=replace(lesser, triple=LINUX))


@pytest.mark.parametrize("name", ["avx512-vnni", "avx-vnni"])
@pytest.mark.parametrize("case", ["MatMul Q8_0", "MatMul Q4_1"])
def test_vnni_kernels_match_the_reference_with_the_instruction_emulated(name, case):
    backend = CpuBackend(emulated(name), threads=2)
    for actual, expected in zip(results(case, backend), results(case, ReferenceBackend())):
        assert relative_error(actual, expected) <= tolerance(case)


def vpermi2w(name, type, low, index, high):
    """Each lane takes the one of 64 entries that its index's low bits name."""
    entries = local(U16, 64)
    entries[0] = low
    entries[32] = high
    return gather(entries, (index & 63).to(I32)).op


@pytest.mark.parametrize("permutes", [False, True])
@pytest.mark.parametrize("table", [codebook._IQ1, codebook._IQ3_XXS], ids=["eights", "fours"])
def test_lookups_give_the_entries_with_permutes_emulated_or_without(table, permutes, monkeypatch):
    monkeypatch.setattr(lookups, "_permutes", lambda target: permutes)
    monkeypatch.setattr(lookups, "intrinsic", vpermi2w)
    target = emulated("avx512-vnni")
    indices = np.random.default_rng(0).integers(0, len(table()), 256, np.uint32)

    def look_up(address):
        words = Pointer(address.op, U32)
        looking = lookups.Lookups(target)
        deferred = Deferred()
        with deferred.tracing():
            found = [looking.add(table, words.load(at, 16)) for at in range(0, 256, 16)]
        looking.perform(deferred)
        for i, entries in enumerate(found):
            deferred.need(entries.op)
            words[16 * i] = entries

    expected = table()[indices]
    code = compile_object(trace(look_up, [ADDRESS]), target.processor)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(load_object(code))(indices.ctypes.data)
    assert np.array_equal(indices, expected)
