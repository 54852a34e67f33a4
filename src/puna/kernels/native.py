"""Compile the kernel IR to object code with LLVM, and load object code into this process."""

import os
import sys
import threading
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from puna.kernels.ir import ENTRY, Function
from puna.kernels.llvm_text import LlvmPrinter
from puna.system import arm_features

LLVM_VERSION = ".".join(map(str, llvm.llvm_version_info))

# Kernels are tiled and vectorized by hand, so they need only cleaning up.
_PASSES = ("sroa", "simplify_cfg", "instruction_combine", "loop_rotate", "new_gvn", "instruction_combine")

llvm_lock = threading.Lock()
_libraries: list[Any] = []  # code is unloaded when its library is collected

if hasattr(os, "register_at_fork"):  # a child would inherit a compilation that never ends
    os.register_at_fork(before=llvm_lock.acquire, after_in_parent=llvm_lock.release, after_in_child=llvm_lock.release)


@dataclass(frozen=True)
class Processor:
    triple: str
    name: str
    features: frozenset[str]

    def __repr__(self) -> str:
        return " ".join([self.triple, self.name, *sorted(self.features)])

    @property
    def architecture(self) -> str:
        return _architecture(self.triple)

    @property
    def fused(self) -> bool:
        """Whether it multiplies and adds floats in one instruction."""
        return self.architecture != "x86_64" or "fma" in self.features


def _architecture(triple: str) -> str:
    return triple.split("-")[0].replace("arm64", "aarch64")


@cache
def _host_features() -> dict[str, bool]:
    arm = _architecture(llvm.get_process_triple()) == "aarch64"
    return {**llvm.get_host_cpu_features(), **(arm_features() if arm else {})}


@cache
def host() -> Processor:
    features = frozenset(name for name, present in _host_features().items() if present)
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@cache
def _machine(processor: Processor) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    # A processor's name implies features that a virtual machine may hide, so the absent ones are named too.
    known = _host_features() if processor.triple == host().triple else ()
    absent = [f"-{name}" for name in known if name not in processor.features]
    features = ",".join(absent + [f"+{name}" for name in sorted(processor.features)])
    target = llvm.Target.from_triple(processor.triple)
    # The linker for Windows allocates each section on its own, so code and constants may be any distance apart.
    reloc, model = ("static", "large") if "windows" in processor.triple else ("pic", "small")
    return target.create_target_machine(cpu=processor.name, features=features, opt=2, reloc=reloc, codemodel=model)


def _optimized(function: Function, processor: Processor) -> Any:
    # LLVM aborts on inline assembly, even if empty, for an architecture other than the host's.
    pin = {"x86_64": "v", "aarch64": "w"}.get(processor.architecture) if processor.triple == host().triple else None
    module = llvm.parse_assembly(LlvmPrinter(processor.fused, pin).module(function))
    module.triple = processor.triple
    module.data_layout = str(_machine(processor).target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    for name in _PASSES:
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, llvm.create_pass_builder(_machine(processor), llvm.create_pipeline_tuning_options()))
    return module


def compile_object(function: Function, processor: Processor) -> bytes:
    with llvm_lock:
        return bytes(_machine(processor).emit_object(_optimized(function, processor)))


def assembly(function: Function, processor: Processor) -> str:
    with llvm_lock:
        return str(_machine(processor).emit_assembly(_optimized(function, processor)))


@cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # JITLink keeps an object's sections together, within reach of its short offsets. llvmlite lacks it on Windows.
    return llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32")


def load_object(code: bytes) -> int:
    """The address of an object's function, which stays valid for the life of the process."""
    with llvm_lock:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(ENTRY)
        _libraries.append(builder.link(_linker(), f"puna{len(_libraries)}"))
        return int(_libraries[-1][ENTRY])
