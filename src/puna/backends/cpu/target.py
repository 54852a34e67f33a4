"""The instruction sets: what each needs, its vector width and register tiles, and its few primitives."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from puna.backends.cpu import dot_products
from puna.backends.cpu.simd import VectorUnit
from puna.errors import UnsupportedError
from puna.kernels import maths
from puna.kernels.ir import F16, F32, I32, U8, U16, U32
from puna.kernels.language import gather, intrinsic, local, table
from puna.kernels.native import Processor, host
from puna.kernels.values import Value, constant


class RegisterTile(NamedTuple):
    """The shape of the accumulators that a GEMM microkernel holds in registers."""

    vectors: int  # of weight rows
    tokens: int


@dataclass(frozen=True)
class Target(VectorUnit):
    name: str
    needs: frozenset[str]
    lanes: int  # of 32 bits
    dot: dot_products.Dot
    integer_tile: RegisterTile
    float_tile: RegisterTile
    streams: int  # in which weights are prefetched
    processor: Processor

    def __repr__(self) -> str:
        return f"{self.name} on {self.processor}"

    @property
    def registers(self) -> int:
        return 16 if self.processor.architecture == "x86_64" and self.lanes < 16 else 32

    @property
    def _converts_halves(self) -> bool:
        return self.processor.architecture == "aarch64" or "f16c" in self.processor.features

    def widen_half(self, bits: Value) -> Value:
        return bits.to(U16).view(F16).to(F32) if self._converts_halves else maths.widen_half(bits)

    def narrow_half(self, x: Value) -> Value:
        return x.to(F16).view(U16) if self._converts_halves else maths.narrow_half(x)

    def translate(self, entries: Sequence[int], word: Value) -> Value:
        """Replace each byte, which is under 16, by its entry in a table of 16."""
        indices = word.view(U8)
        for feature, size, name in _SHUFFLES:
            if feature in self.processor.features and size == indices.type.lanes:
                repeated = constant(indices.type, list(entries) * (size // 16))
                return Value(intrinsic(name, indices.type, repeated, indices)).view(U32)
        return gather(table(np.array(entries, np.uint8)), indices.to(I32)).view(U32)

    def relax(self) -> None:
        """Tell the core that this is a waiting loop."""
        if self.processor.architecture == "x86_64":
            intrinsic("x86.sse2.pause", None)
        elif self.processor.architecture == "aarch64":
            intrinsic("aarch64.hint", None, constant(I32, 1))

    def flush_subnormals(self, flush: bool) -> None:
        """Decaying states and tiny attention weights give subnormal results, which x86 makes very slowly."""
        if self.processor.architecture == "x86_64":
            control = local(U32, 1)
            intrinsic("x86.sse.stmxcsr", None, control.address)
            control[0] = control[0] | 0x8000 if flush else control[0] & ~0x8000
            intrinsic("x86.sse.ldmxcsr", None, control.address)


_SHUFFLES = (
    ("avx512bw", 64, "x86.avx512.pshuf.b.512"),
    ("avx2", 32, "x86.avx2.pshuf.b"),
    ("ssse3", 16, "x86.ssse3.pshuf.b.128"),
    ("neon", 16, "aarch64.neon.tbl1.v16i8"),
)
_AVX2 = "avx2 fma f16c"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512dq avx512vl"
_VNNI = dot_products.Stepwise(dot_products.vnni)
_SDOT = dot_products.Stepwise(dot_products.sdot, signed=True)

# The best comes first.
TARGETS = {
    name: Target(
        name, frozenset(needs.split()), lanes, dot, RegisterTile(*integer), RegisterTile(*floating), streams, host()
    )
    for name, needs, lanes, dot, integer, floating, streams in (
        ("avx512-vnni", f"{_AVX512} avx512vnni", 16, _VNNI, (2, 6), (4, 6), 1),
        ("avx512", _AVX512, 16, dot_products.Maddubs(), (2, 6), (4, 6), 1),
        ("avx-vnni", f"{_AVX2} avxvnni", 8, _VNNI, (2, 5), (2, 6), 8),
        ("avx2", _AVX2, 8, dot_products.Maddubs(), (2, 4), (2, 6), 8),
        ("neon-i8mm", "neon dotprod i8mm", 4, dot_products.Smmla(), (2, 6), (4, 5), 1),
        ("neon-dotprod", "neon dotprod", 4, _SDOT, (2, 6), (4, 5), 1),
        ("portable", "", 4, dot_products.Stepwise(dot_products.portable, signed=True), (2, 3), (2, 4), 1),
    )
}


def supported() -> list[Target]:
    """The targets that this processor can run. All but the best are limited to the features that they need."""
    usable = [target for target in TARGETS.values() if target.needs <= host().features]
    return [usable[0], *map(_confined, usable[1:])]


def _confined(target: Target) -> Target:
    baseline = {"sse", "sse2", "64bit", "cmov", "cx8", "neon", "fp-armv8"} & host().features
    return replace(target, processor=replace(host(), features=target.needs | baseline))


def choose() -> Target:
    """The best target, or the one that PUNA_CPU names."""
    targets = {target.name: target for target in supported()}
    name = os.environ.get("PUNA_CPU") or next(iter(targets))
    if name not in targets:
        raise UnsupportedError(f"PUNA_CPU is {name!r}, but this processor runs only {', '.join(targets)}")
    return targets[name]
