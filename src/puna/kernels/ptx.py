"""Compile a GPU kernel to PTX, through LLVM. NVIDIA's driver turns that into the code of any card from Ampere on."""

from functools import cache
from typing import Any

import llvmlite.binding as llvm

from puna.kernels.ir import ENTRY, I32, U32, Op
from puna.kernels.llvm_text import LlvmPrinter, type_name
from puna.kernels.native import llvm_lock
from puna.kernels.threads import QUAD, Kernel

OLDEST = 8, 0  # the compute capability that the PTX is for
_TRIPLE = "nvptx64-nvidia-cuda"
_GLOBAL = "addrspace(1)"
_SHARED = "addrspace(3)"
_RESIDENT_THREADS = 512  # resident threads to aim for on a multiprocessor, which bounds the registers of each


class _PtxPrinter(LlvmPrinter):
    alignment = ""

    def __init__(self) -> None:
        super().__init__(fused=True, pin=None)
        self.shared: list[str] = []

    def kernel(self, kernel: Kernel) -> str:
        parameters = kernel.function.parameters
        written = kernel.written()
        self.names.update({op: f"%p{i}" for i, op in enumerate(parameters)})
        for op in kernel.operations():
            if op.name == "shared":
                self.shared.append(
                    f"@s{len(self.shared)} = internal {_SHARED} global [{op.detail} x i32] undef, align 16"
                )
                self.names[op] = f"@s{len(self.shared) - 1}"
        self._block(kernel.function.body)
        tables = [
            f'{name} = internal {_GLOBAL} constant [{len(data)} x i8] c"\\{data.hex(chr(92))}", align 16'
            for data, name in self.tables.items()
        ]
        # An array that is written may not be `noalias`, which would let its loads and stores cross barriers.
        arrays = (f"ptr {_GLOBAL} {'' if op in written else 'noalias readonly'} {self.names[op]}" for op in parameters)
        resident = max(1, _RESIDENT_THREADS // max(kernel.threads, 256))
        bounds = f'"nvvm.maxntid"="{kernel.threads}" "nvvm.minctasm"="{resident}"'
        head = f"define ptx_kernel void @{ENTRY}({', '.join(arrays)}) nounwind convergent {bounds} {{"
        body = [head, *self.locals, *self.lines, "ret void", "}"]
        return "\n".join([*tables, *self.shared, *self.declarations.values(), *body])

    def _block(self, ops: list[Op]) -> None:
        super()._block([op for op in ops if op.name != "shared"])

    def _arithmetic(self, op: Op) -> str:
        if op.type == I32 and op.name in ("div", "rem"):
            return f"u{op.name} {self._typed(op.operands[0])}, {self._name(op.operands[1])}"
        return super()._arithmetic(op)

    def _op_load(self, op: Op) -> str:
        return f"load {type_name(op.type)}, {self._typed(op.operands[0])}"

    def _op_store(self, op: Op) -> str:
        return f"store {self._list(reversed(op.operands))}"

    def _address(self, op: Op) -> str:
        array, index = op.operands[:2]
        pointer = f"ptr {_SHARED if array.name == 'shared' else _GLOBAL}"
        return f"{pointer} {self._define(f'getelementptr i32, {pointer} {self._name(array)}, {self._typed(index)}')}"

    def _op_read(self, op: Op) -> str:
        return f"load {type_name(op.type)}, {self._address(op)}, align {(op.type or U32).size}"

    def _op_write(self, op: Op) -> str:
        words = op.operands[2:]
        stored = self._typed(words[0]) if len(words) == 1 else self._build_vector("i32", [self._name(x) for x in words])
        return f"store {stored}, {self._address(op)}, align {4 * len(words)}"

    def _build_vector(self, element: str, names: list[str]) -> str:
        type = f"<{len(names)} x {element}>"
        vector = "poison"
        for i, name in enumerate(names):
            vector = self._define(f"insertelement {type} {vector}, {element} {name}, i32 {i}")
        return f"{type} {vector}"

    def _op_atomic_add(self, op: Op) -> str:
        return f"atomicrmw add {self._address(op)}, {self._typed(op.operands[2])} monotonic"

    def _op_atomic_max(self, op: Op) -> str:
        return f"atomicrmw umax {self._address(op)}, {self._typed(op.operands[2])} monotonic"

    def _op_thread(self, op: Op) -> str:
        return self._call("nvvm.read.ptx.sreg.tid.x", I32, [])

    def _op_workgroup(self, op: Op) -> str:
        return self._call(f"nvvm.read.ptx.sreg.ctaid.{'xyz'[op.detail]}", I32, [])

    def _op_barrier(self, op: Op) -> str:
        return self._call("nvvm.barrier.cta.sync.aligned.all", None, [Op("constant", I32, detail=0)])

    def _op_uniform_load(self, op: Op) -> str:
        self.lines.append(self._op_barrier(op))
        word = self._define(f"load i32, ptr {_SHARED} {self._name(op.operands[0])}")
        self.lines.append(self._op_barrier(op))
        return f"bitcast i32 {word} to i32"

    def _op_exp2(self, op: Op) -> str:
        return self._call("nvvm.ex2.approx.f32", op.type, op.operands)

    def _op_dp4a(self, op: Op) -> str:
        return self._call("nvvm.idp4a.s.s", I32, op.operands)

    def _halves(self, word: Op) -> str:
        return f"<2 x half> {self._define(f'bitcast {self._typed(word)} to <2 x half>')}"

    def _op_half_of(self, op: Op) -> str:
        return f"fpext half {self._define(f'extractelement {self._halves(op.operands[0])}, i32 {op.detail}')} to float"

    def _op_two_halves(self, op: Op) -> str:
        pair = self._build_vector("float", [self._name(x) for x in op.operands])
        return f"bitcast <2 x half> {self._define(f'fptrunc {pair} to <2 x half>')} to i32"

    def _permute(self, a: int | str, b: int | str, selector: int | str) -> str:
        """Each of a selector's four low nibbles picks one of the eight bytes of two words."""
        self.declarations["prmt"] = "declare i32 @llvm.nvvm.prmt(i32, i32, i32)"
        return f"call i32 @llvm.nvvm.prmt(i32 {a}, i32 {b}, i32 {selector})"

    def _op_translate(self, op: Op) -> str:
        define = self._define
        word = self._name(op.operands[0])
        pairs = define(f"or i32 {word}, {define(f'lshr i32 {word}, 4')}")
        nibbles = define(self._permute(pairs, 0, 0x4420))
        within = define(f"and i32 {nibbles}, {0x7777}")
        low, high = (define(self._permute(a, b, within)) for a, b in (op.detail[:2], op.detail[2:]))
        upper = define(f"and i32 {define(f'lshr i32 {nibbles}, 1')}, {0x4444}")
        return self._permute(low, high, define(f"or i32 {upper}, {0x3210}"))

    def _op_mma(self, op: Op) -> str:
        name = "@llvm.nvvm.mma.m16n8k16.row.col.f32.f32"
        result = "{float, float, float, float}"
        self.declarations[name] = f"declare {result} {name}({', '.join(['<2 x half>'] * 6 + ['float'] * QUAD)})"
        arguments = [*map(self._halves, op.operands[:6]), *map(self._typed, op.operands[6:])]
        sums = self._define(f"call {result} {name}({', '.join(arguments)})")
        vector = self._build_vector("float", [self._define(f"extractvalue {result} {sums}, {i}") for i in range(QUAD)])
        return f"bitcast {vector} to {type_name(op.type)}"


@cache
def _machine() -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(_TRIPLE).create_target_machine(
        cpu="sm_{}{}".format(*OLDEST), features="+ptx70", opt=3
    )


def compile_ptx(kernel: Kernel) -> str:
    text = _PtxPrinter().kernel(kernel)
    with llvm_lock:
        module = llvm.parse_assembly(text)
        module.triple = _TRIPLE
        module.data_layout = str(_machine().target_data)
        module.verify()
        builder = llvm.create_pass_builder(_machine(), llvm.create_pipeline_tuning_options(speed_level=2))
        builder.getModulePassManager().run(module, builder)
        return str(_machine().emit_assembly(module))
