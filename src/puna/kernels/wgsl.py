"""Print a GPU kernel as WGSL. It needs no optional feature of WebGPU."""

from typing import NamedTuple

import numpy as np

from puna.kernels.ir import BOOL, ENTRY, F32, I32, U32, Op, Type
from puna.kernels.threads import QUAD, WRITES, Kernel

_TYPES = {BOOL: "bool", F32: "f32", I32: "i32", U32: "u32"}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^"}
_SHIFTS = {"shl": "<<", "shr": ">>"}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_FUNCTIONS = ("abs", "sqrt", "fma", "exp2")
_LARGEST = float(np.finfo(np.float32).max)


class Shader(NamedTuple):
    text: str
    writes: list[bool]  # for each parameter
    tables: bytes  # if there are any, they are bound after the parameters


def _literal(type: Type, value: float) -> str:
    if type == BOOL:
        return "true" if value else "false"
    if type == F32:  # WGSL has no infinity
        return f"({float(np.float32(max(-_LARGEST, min(_LARGEST, value))))!r}f)"
    word = int(value) % 2**32
    return f"{word}u" if type == U32 else f"i32({(word + 2**31) % 2**32 - 2**31})"


def _element(uses: list[Op]) -> str:
    """An array's element type. It is vec4 for wide accesses, unless single words are written, which would race."""
    if any(op.name in WRITES[1:] for op in uses):
        return "atomic<u32>"
    written = {len(op.operands) - 2 for op in uses if op.name == "write"}
    wide = QUAD in written or any(op.type == U32 * QUAD for op in uses)
    return "vec4<u32>" if wide and 1 not in written else "u32"


class _WgslPrinter:
    """Each `_op_*` method returns the expression or statement for one kind of operation."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.names = {op: f"a{i}" for i, op in enumerate(kernel.function.parameters)}
        self.uses: dict[Op, list[Op]] = {}
        for op in kernel.operations():
            if op.name == "read" or op.name in WRITES:
                self.uses.setdefault(op.operands[0], []).append(op)
        self.elements = {array: _element(uses) for array, uses in self.uses.items()}
        self.tables: dict[bytes, int] = {}
        self.globals: list[str] = []
        self.locals: list[str] = []
        self.lines: list[str] = []

    def shader(self) -> Shader:
        parameters = self.kernel.function.parameters
        written = self.kernel.written()
        self._block(self.kernel.function.body)
        for i, op in enumerate(parameters):
            self._bind(i, self.names[op], "read_write" if op in written else "read", self.elements.get(op, "u32"))
        if self.tables:
            self._bind(len(parameters), "tables", "read", "u32")
        builtins = "@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) workgroup: vec3<u32>"
        head = f"@compute @workgroup_size({self.kernel.threads}) fn {ENTRY}({builtins}) {{"
        text = "\n".join([*self.globals, head, *self.locals, *self.lines, "}"])
        return Shader(text, [op in written for op in parameters], b"".join(self.tables))

    def _bind(self, number: int, name: str, access: str, element: str) -> None:
        self.globals.append(f"@group(0) @binding({number}) var<storage, {access}> {name}: array<{element}>;")

    def _name(self, op: Op) -> str:
        assert op.type is not None
        return _literal(op.type, op.detail) if op.name == "constant" else self.names[op]

    def _all(self, op: Op) -> list[str]:
        return [self._name(x) for x in op.operands]

    def _block(self, ops: list[Op]) -> None:
        for op in ops:
            name = self.names[op] = f"v{len(self.names)}"
            if op.name == "local":
                self.locals.append(f"var {name}: {_TYPES[op.detail[0]]};")
            elif op.name == "shared":
                element = self.elements.get(op, "u32")
                count = op.detail // QUAD if element == "vec4<u32>" else op.detail
                self.globals.append(f"var<workgroup> {name}: array<{element}, {count}>;")
            elif op.body is not None:
                self.lines.append(f"if {self._name(op.operands[0])} {{" if op.name == "if" else "loop {")
                self._block(op.body)
                self.lines.append("}")
            else:
                self.lines.append(f"let {name} = {self._text(op)};" if op.type else f"{self._text(op)};")

    def _text(self, op: Op) -> str:
        if op.name in _OPERATORS:
            return self._arithmetic(op)
        if op.name in _SHIFTS:
            return f"{self._name(op.operands[0])} {_SHIFTS[op.name]} u32({self._name(op.operands[1])})"
        if op.name in _FUNCTIONS:
            return f"{op.name}({', '.join(self._all(op))})"
        return op.name if op.name in ("break", "return") else getattr(self, f"_op_{op.name}")(op)

    def _arithmetic(self, op: Op) -> str:
        a, b = self._all(op)
        sign = "!=" if (op.name, op.type) == ("xor", BOOL) else _OPERATORS[op.name]
        return f"i32(u32({a}) {sign} u32({b}))" if op.type == I32 and sign in "/%" else f"{a} {sign} {b}"

    def _op_neg(self, op: Op) -> str:
        return "-{}".format(*self._all(op))

    def _op_compare(self, op: Op) -> str:
        return f" {_COMPARISONS[op.detail]} ".join(self._all(op))

    def _op_select(self, op: Op) -> str:
        return "select({2}, {1}, {0})".format(*self._all(op))

    def _op_convert(self, op: Op) -> str:
        return f"{_TYPES[op.type or BOOL]}({self._name(op.operands[0])})"

    def _op_view(self, op: Op) -> str:
        return f"bitcast<{_TYPES[op.type or BOOL]}>({self._name(op.operands[0])})"

    def _op_pick(self, op: Op) -> str:
        return f"{self._name(op.operands[0])}[{op.detail[0]}]"

    def _op_load(self, op: Op) -> str:
        return self._name(op.operands[0])

    def _op_store(self, op: Op) -> str:
        return " = ".join(self._all(op))

    def _elements(self, op: Op, count: int) -> list[str]:
        """The elements of an array that hold some words."""
        array = op.operands[0]
        index = f"u32({self._name(op.operands[1])})"
        if array.name == "table":
            start = self.tables.setdefault(array.detail, sum(map(len, self.tables)) // 4)
            return [f"tables[{index} + {start + i}u]" for i in range(count)]
        if self.elements[array] != "vec4<u32>":
            return [f"{self.names[array]}[{index} + {i}u]" for i in range(count)]
        return [f"{self.names[array]}[{index} >> 2u]" + (f"[{index} & 3u]" if count == 1 else "")]

    def _op_read(self, op: Op) -> str:
        elements = self._elements(op, (op.type or U32).lanes)
        if self.elements[op.operands[0]] == "atomic<u32>":
            elements = [f"atomicLoad(&{element})" for element in elements]
        return elements[0] if len(elements) == 1 else f"vec4({', '.join(elements)})"

    def _op_write(self, op: Op) -> str:
        words = [self._name(x) for x in op.operands[2:]]
        elements = self._elements(op, len(words))
        words = words if len(elements) == len(words) else [f"vec4({', '.join(words)})"]
        form = "atomicStore(&{}, {})" if self.elements[op.operands[0]] == "atomic<u32>" else "{} = {}"
        return "; ".join(map(form.format, elements, words))

    def _op_atomic_add(self, op: Op) -> str:
        return f"atomicAdd(&{self._elements(op, 1)[0]}, {self._name(op.operands[2])})"

    def _op_atomic_max(self, op: Op) -> str:
        return f"atomicMax(&{self._elements(op, 1)[0]}, {self._name(op.operands[2])})"

    def _op_thread(self, op: Op) -> str:
        return "i32(thread)"

    def _op_workgroup(self, op: Op) -> str:
        return f"i32(workgroup[{op.detail}])"

    def _op_barrier(self, op: Op) -> str:
        return "storageBarrier(); " * op.detail + "workgroupBarrier()"

    def _op_uniform_load(self, op: Op) -> str:
        return f"workgroupUniformLoad(&{self._name(op.operands[0])}[0])"

    def _op_dp4a(self, op: Op) -> str:
        return "dot4I8Packed({}, {}) + {}".format(*self._all(op))

    def _op_half_of(self, op: Op) -> str:
        return f"unpack2x16float({self._name(op.operands[0])})[{op.detail}]"

    def _op_two_halves(self, op: Op) -> str:
        return "pack2x16float(vec2({}, {}))".format(*self._all(op))

    def _op_translate(self, op: Op) -> str:
        codes = f"unpack4xU8({self._name(op.operands[0])})"
        words = [f"vec4({word}u)" for word in op.detail]
        for bit in (4, 8):
            test = f"({codes} & vec4({bit}u)) != vec4(0u)"
            words = [f"select({low}, {high}, {test})" for low, high in zip(words[::2], words[1::2])]
        return f"pack4xU8({words[0]} >> (({codes} & vec4(3u)) << vec4(3u)))"


def shader(kernel: Kernel) -> Shader:
    return _WgslPrinter(kernel).shader()
