"""Print the kernel IR as LLVM's textual IR."""

import struct
from collections.abc import Iterable, Sequence

import numpy as np

from puna.kernels.ir import BOOL, ENTRY, I32, Function, Op, Type

# The instruction for floats, for signed integers and for unsigned ones.
_ARITHMETIC = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
}
_FLOAT_FUNCTIONS = {"abs": "fabs", "sqrt": "sqrt", "fma": "fma"}
# Nothing may become a call to the C library. The one outside call is Windows's own probe for a frame over a page.
_ATTRIBUTES = 'nounwind "no-builtins" "min-legal-vector-width"="512" "prefer-vector-width"="512"'
_ATTRIBUTES += ' "frame-pointer"="all" alignstack(64)'  # keeps spilled vectors from straddling cache lines and pages


def type_name(type: Type | None) -> str:
    if type is None:
        return "void"
    if type.kind == "float":
        element = {16: "half", 32: "float", 64: "double"}[type.bits]
    else:
        element = "ptr" if type.kind == "pointer" else f"i{type.bits}"
    return element if type.lanes == 1 else f"<{type.lanes} x {element}>"


def _literal(type: Type, value: float | Sequence[float]) -> str:
    if isinstance(value, Sequence):
        elements = [f"{type_name(type * 1)} {_literal(type * 1, x)}" for x in value]
        return f"<{', '.join(elements)}>" if type.lanes > 1 else _literal(type, value[0])
    if type.lanes > 1:
        return f"splat ({type_name(type * 1)} {_literal(type * 1, value)})"
    if type.kind == "float":
        return "0x" + struct.pack(">d", np.dtype(f"f{type.size}").type(value)).hex()
    half = 1 << type.bits - 1
    return str((int(value) + half) % (2 * half) - half)


def _conversion(source: Type, result: Type) -> str:
    if "pointer" in (source.kind, result.kind):
        return "inttoptr" if result.kind == "pointer" else "ptrtoint"
    if source.kind == "float" and result.kind == "float":
        return "fpext" if result.bits > source.bits else "fptrunc"
    if source.kind == "float":
        return "fptosi" if result.kind == "int" else "fptoui"
    if result.kind == "float":
        return "sitofp" if source.kind == "int" else "uitofp"
    if result.bits <= source.bits:
        return "trunc" if result.bits < source.bits else "bitcast"
    return "sext" if source.kind == "int" else "zext"


def _type(op: Op) -> Type:
    assert op.type is not None
    return op.type


def _suffix(type: Type) -> str:
    return (f"v{type.lanes}" if type.lanes > 1 else "") + ("f" if type.kind == "float" else "i") + str(type.bits)


class LlvmPrinter:
    """Each `_op_*` method returns the instruction for one kind of operation."""

    alignment = ", align 64"  # of local arrays

    def __init__(self, fused: bool, pin: str | None) -> None:
        self.fused = fused
        self.pin = pin
        self.names: dict[Op, str] = {}
        self.tables: dict[bytes, str] = {}
        self.declarations: dict[str, str] = {}
        self.locals: list[str] = []
        self.lines: list[str] = []
        self.exits: list[str] = []
        self.count = 0

    def module(self, function: Function) -> str:
        self.names.update({op: f"%p{i}" for i, op in enumerate(function.parameters)})
        self._block(function.body)
        tables = [
            f'{name} = private constant [{len(data)} x i8] c"\\{data.hex(chr(92))}", align 64'
            for data, name in self.tables.items()
        ]
        head = f"define void @{ENTRY}({self._list(function.parameters)}) {_ATTRIBUTES} {{"
        return "\n".join([*tables, *self.declarations.values(), head, *self.locals, *self.lines, "ret void", "}"])

    def _fresh(self) -> str:
        self.count += 1
        return f"v{self.count}"

    def _name(self, op: Op) -> str:
        if op.name == "constant":
            return _literal(_type(op), op.detail)
        if op.name == "table":
            return self.tables.setdefault(op.detail, f"@table{len(self.tables)}")
        return self.names[op]

    def _typed(self, op: Op) -> str:
        return f"{type_name(op.type)} {self._name(op)}"

    def _list(self, ops: Iterable[Op]) -> str:
        return ", ".join(map(self._typed, ops))

    def _define(self, instruction: str) -> str:
        name = f"%{self._fresh()}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def _block(self, ops: list[Op]) -> None:
        for op in ops:
            if op.name == "local":
                self.names[op] = f"%{self._fresh()}"
                array = f"[{op.detail[1]} x {type_name(op.detail[0])}]"
                self.locals.append(f"{self.names[op]} = alloca {array}{self.alignment}")
            elif op.body is not None:
                self._nest(op, op.body)
            else:
                write = self._arithmetic if op.name in _ARITHMETIC else getattr(self, f"_op_{op.name}")
                instruction = write(op)
                if op.type is None:
                    self.lines.append(instruction)
                else:
                    self.names[op] = self._define(instruction)

    def _nest(self, op: Op, body: list[Op]) -> None:
        start = self._fresh()
        end = self._fresh()
        if op.name == "if":
            self.lines += [f"br {self._typed(op.operands[0])}, label %{start}, label %{end}", f"{start}:"]
            self._block(body)
        else:
            self.lines += [f"br label %{start}", f"{start}:"]
            self.exits.append(end)
            self._block(body)
            self.exits.pop()
        self.lines += [f"br label %{end if op.name == 'if' else start}", f"{end}:"]

    def _call(self, name: str, type: Type | None, operands: Sequence[Op]) -> str:
        parameters = ", ".join(type_name(op.type) for op in operands)
        self.declarations[name] = f"declare {type_name(type)} @llvm.{name}({parameters})"
        return f"call {type_name(type)} @llvm.{name}({self._list(operands)})"

    def _vector(self, op: Op) -> str:
        """An operand as a vector, even if it has one lane."""
        if _type(op).lanes > 1:
            return self._typed(op)
        type = f"<1 x {type_name(op.type)}>"
        return f"{type} {self._define(f'insertelement {type} poison, {self._typed(op)}, i32 0')}"

    def _shuffle(self, a: str, b: str, lanes: Sequence[int]) -> str:
        return f"shufflevector {a}, {b}, <{len(lanes)} x i32> {_literal(I32 * len(lanes), lanes)}"

    def _arithmetic(self, op: Op) -> str:
        instruction = _ARITHMETIC[op.name][{"float": 0, "int": 1}.get(_type(op).kind, 2)]
        return f"{instruction} {self._typed(op.operands[0])}, {self._name(op.operands[1])}"

    def _float_function(self, op: Op) -> str:
        return self._call(f"{_FLOAT_FUNCTIONS[op.name]}.{_suffix(_type(op))}", op.type, op.operands)

    _op_abs = _op_sqrt = _float_function

    def _op_fma(self, op: Op) -> str:
        if self.fused:
            return self._float_function(op)
        a, b, c = op.operands
        return f"fadd {self._typed(c)}, {self._define(f'fmul {self._typed(a)}, {self._name(b)}')}"

    def _op_neg(self, op: Op) -> str:
        (x,) = op.operands
        if _type(op).kind == "float":
            return f"fneg {self._typed(x)}"
        return f"sub {type_name(op.type)} zeroinitializer, {self._name(x)}"

    def _op_compare(self, op: Op) -> str:
        a, b = op.operands
        if _type(a).kind == "float":
            test = f"fcmp {'u' if op.detail == 'ne' else 'o'}"
        else:
            test = "icmp " + ("" if op.detail in ("eq", "ne") else "s" if _type(a).kind == "int" else "u")
        return f"{test}{op.detail} {self._typed(a)}, {self._name(b)}"

    def _op_select(self, op: Op) -> str:
        return f"select {self._list(op.operands)}"

    def _op_convert(self, op: Op) -> str:
        (x,) = op.operands
        return f"{_conversion(_type(x), _type(op))} {self._typed(x)} to {type_name(op.type)}"

    def _op_view(self, op: Op) -> str:
        return f"bitcast {self._typed(op.operands[0])} to {type_name(op.type)}"

    def _op_pick(self, op: Op) -> str:
        vector = self._vector(op.operands[0])
        if len(op.detail) == 1:
            return f"extractelement {vector}, i32 {op.detail[0]}"
        return self._shuffle(vector, vector, op.detail)

    def _op_join(self, op: Op) -> str:
        a, b = map(self._vector, op.operands)
        return self._shuffle(a, b, range(_type(op).lanes))

    def _op_advance(self, op: Op) -> str:
        return f"getelementptr i8, {self._list(op.operands)}"

    def _op_load(self, op: Op) -> str:
        return f"load {type_name(op.type)}, {self._typed(op.operands[0])}, align 1"

    def _op_store(self, op: Op) -> str:
        return f"store {self._list(reversed(op.operands))}, align 1"

    def _op_gather(self, op: Op) -> str:
        type = _type(op)
        addresses = Op("addresses", Type("pointer", 64, type.lanes))
        self.names[addresses] = self._define(f"getelementptr {type_name(type * 1)}, {self._list(op.operands)}")
        if type.lanes == 1:
            return f"load {type_name(type)}, {self._typed(addresses)}"
        operands = [addresses, Op("constant", BOOL * type.lanes, detail=1), Op("constant", type, detail=0)]
        return self._call(f"masked.gather.{_suffix(type)}.v{type.lanes}p0", type, operands)

    def _op_prefetch(self, op: Op) -> str:
        hints = [Op("constant", I32, detail=hint) for hint in (0, 3, 1)]  # a read of data, into every cache level
        return self._call("prefetch.p0", None, [*op.operands, *hints])

    def _op_pin(self, op: Op) -> str:
        if self.pin is None:
            return self._op_view(op)
        return f'call {type_name(op.type)} asm sideeffect "", "={self.pin},0"({self._list(op.operands)})'

    def _op_intrinsic(self, op: Op) -> str:
        return self._call(op.detail, op.type, op.operands)

    def _op_call(self, op: Op) -> str:
        return f"call void {self._name(op.operands[0])}({self._list(op.operands[1:])})"

    def _op_atomic_load(self, op: Op) -> str:
        return f"load atomic {type_name(op.type)}, {self._list(op.operands)} seq_cst, align {_type(op).size}"

    def _op_atomic_add(self, op: Op) -> str:
        return f"atomicrmw add {self._list(op.operands)} seq_cst"

    def _op_compare_and_swap(self, op: Op) -> str:
        pair = self._define(f"cmpxchg {self._list(op.operands)} seq_cst seq_cst")
        return f"extractvalue {{{type_name(op.type)}, i1}} {pair}, 0"

    def _op_break(self, op: Op) -> str:
        return f"br label %{self.exits[-1]}\n{self._fresh()}:"

    def _op_return(self, op: Op) -> str:
        return f"ret void\n{self._fresh()}:"
