"""Runs PTX in NumPy, by the meaning that NVIDIA's manual gives the instructions that puna's kernels come out as.

All threads go at once. An access that is misaligned or outside its array is an error, as is a barrier that only some
threads of a workgroup reach, and a race: two threads that use a word, one to write it, with no barrier between them.
WebGPU hides all of these.
"""

import operator
import re
from collections import defaultdict

import numpy as np

_KINDS = {"b": "u", "u": "u", "s": "i", "f": "f"}
_THREADS_AT_ONCE = 1 << 14
_PLAIN = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "xor", "neg", "abs")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "mov": lambda x: x,
    "min": np.fmin,
    "max": np.fmax,
    "sqrt": np.sqrt,
    "ex2": np.exp2,
    "rcp": np.reciprocal,
    "rem": np.fmod,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else a // b,
    "fma": lambda a, b, c: a.astype(float) * b + c,
}


def _dtype(name):
    return np.dtype(bool if name == "pred" else f"{_KINDS[name[0]]}{int(name[1:]) // 8}")


# Masks of a use of a word. Between them is the number of barriers before it.
_THREAD = (1 << 12) - 1
_WORKGROUP = -1 << 36
_ATOMIC = _THREAD - 1  # in the place of a thread, as is _THREAD for several


def _unordered(earlier, later):
    apart = earlier ^ later
    return (earlier != 0) & (apart != 0) & ((apart <= _THREAD) | (apart & _WORKGROUP != 0))


class _Uses:
    """Who last wrote and read each word of an array."""

    def __init__(self, array):
        self.writes, self.reads = np.zeros((2, array.size // 4), np.int64)

    def read(self, words, uses):
        assert not _unordered(self.writes[words], uses).any(), "a race: a word is read as it is written"
        before = self.reads[words]
        self.reads[words] = uses
        for other in (self.reads[words], before):
            several = _unordered(other, uses)
            self.reads[words[several]] = (uses | np.where((other ^ uses) & _WORKGROUP, _WORKGROUP, _THREAD))[several]

    def write(self, words, uses):
        earlier = _unordered(self.writes[words], uses) | _unordered(self.reads[words], uses)
        self.writes[words] = uses
        assert not earlier.any() and (self.writes[words] == uses).all(), "a race: a word is written as it is used"


class Kernel:
    """Memory is a dict of byte arrays. An address has its array's number in its high word."""

    def __init__(self, text):
        text = re.sub(r"//.*|\.pragma.*", "", text)
        self.most_threads = int(re.search(r"\.maxntid (\d+)", text)[1])
        self.parameters = re.findall(r"\.param .*?(\w+),?\n", text)
        self.tables = {
            name: np.array([*numbers.split(","), *[0] * int(size)][: int(size)], np.uint8)
            for name, size, numbers in re.findall(r"\.global .* (\w+)\[(\d+)\] = \{(.*)\}", text)
        }
        declared = re.findall(r"\.shared \.align .* ([\w$]+)(?:\[(\d+)\])?;", text)
        self.shared = {name: int(size or 4) for name, size in declared}  # LLVM makes a scalar of an array of one word
        body = re.sub(r"\{ \.reg \.b16 tmp; (.*); \}", r"\1;", text[text.index("\n{") + 2 : text.rindex("}")])
        self.code = []
        self.labels = {}
        for labels, statement in re.findall(r"((?:\s*\$\w+:)*)\s*([^;]+);", body):
            self.labels |= dict.fromkeys(re.findall(r"\$\w+", labels), len(self.code))
            if not statement.startswith("."):
                guard, name, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", statement, re.DOTALL).groups()
                operands = [x.strip() for x in re.findall(r"\s*(\{.*?\}|[^,]+)", rest)]
                operands = [re.findall(r"[^{},\s]+", x) if x[0] == "{" else x for x in operands]
                self.code.append((guard, name.split("."), operands))

    def launch(self, grid, threads, arguments, memory):
        assert threads <= self.most_threads and len(arguments) == len(self.parameters) and max(grid[1:]) < 1 << 16
        workgroups = np.indices(grid).reshape(3, -1)
        together = max(1, _THREADS_AT_ONCE // threads)
        uses = {}
        with np.errstate(all="ignore"):
            for first in range(0, workgroups.shape[1], together):
                _Machine(self, workgroups[:, first : first + together], threads, arguments, memory).run(first, uses)


class _Machine:
    def __init__(self, kernel, workgroups, threads, arguments, memory):
        self.kernel = kernel
        self.threads = threads
        self.count = workgroups.shape[1] * threads
        self.workgroup, thread = np.divmod(np.arange(self.count, dtype=np.uint32), threads)
        self.registers = {"%tid.x": thread}
        self.registers |= {
            f"%ctaid.{axis}": row.astype(np.uint32)[self.workgroup] for axis, row in zip("xyz", workgroups)
        }
        own = kernel.tables | {
            name: np.full((workgroups.shape[1], size), 255, "u1") for name, size in kernel.shared.items()
        }
        self.memory = memory | dict(enumerate(own.values(), 1 << 20))
        self.symbols = {name: number << 32 for number, name in enumerate(own, 1 << 20)}
        self.symbols |= dict(zip(kernel.parameters, arguments))

    def run(self, first_workgroup, uses):
        """The threads that are furthest behind go first, so that those that parted meet again."""
        self.stamps = self.workgroup.astype(np.int64) + first_workgroup + 1 << 36 | self.registers["%tid.x"]
        self.uses = {"global": uses, "shared": {}}
        self.ready = defaultdict(list, {0: [np.arange(self.count)]})
        self.waiting = defaultdict(list)
        entries = set(self.kernel.labels.values())
        while self.ready or self.waiting:
            if not self.ready:
                self.ready, self.waiting = self.waiting, self.ready
                for parts in self.ready.values():
                    assert set(np.bincount(self.workgroup[np.concatenate(parts)])) <= {0, self.threads}, (
                        "a split barrier"
                    )
            at = min(self.ready)
            self.choose(np.sort(np.concatenate(self.ready.pop(at))))
            while self.step(at, *self.kernel.code[at]):
                if (at := at + 1) in entries:
                    self.ready[at].append(self.numbers)
                    break

    def choose(self, numbers):
        self.numbers = numbers
        self.active = slice(None) if len(numbers) == self.count else numbers

    def step(self, at, guard, name, operands):
        """Whether any thread goes on to the next instruction."""
        if name[0] == "bra":
            taken = self.get(guard.lstrip("!"), "pred") ^ (guard[0] == "!") if guard else self.numbers >= 0
            if taken.any():
                self.ready[self.kernel.labels[operands[0]]].append(self.numbers[taken])
                self.choose(self.numbers[~taken])
            return len(self.numbers)
        assert guard is None
        if name[0] == "bar":
            self.waiting[at + 1].append(self.numbers)
            self.stamps[self.active] += _THREAD + 1
        elif name[0] != "ret":
            getattr(self, f"_{name[0]}", self._plain)(name, *operands)
            return True
        return False

    def get(self, operand, type):
        dtype = _dtype(type)
        if operand[0] == "%":
            bits = self.registers[operand][self.active]
            return bits.view(dtype) if bits.itemsize == dtype.itemsize else bits.astype(dtype)
        number = self.symbols.get(operand) or (int(operand[2:], 16) if operand[:2] in ("0f", "0x") else int(operand))
        return np.full(
            len(self.numbers), number % 256**dtype.itemsize & (1 if type == "pred" else -1), f"u{dtype.itemsize}"
        ).view(dtype)

    def put(self, register, values, type):
        if register not in self.registers:
            kind = re.match(r"%?([a-z]+)", register)[1]
            self.registers[register] = np.zeros(self.count, {"p": bool, "rs": "u2", "rd": "u8"}.get(kind, "u4"))
        values = values.astype(_dtype(type), copy=False)
        self.registers[register][self.active] = values.view(f"u{values.itemsize}") if type[0] == "f" else values

    def _plain(self, name, result, *operands):
        self.put(result, _PLAIN[name[0]](*(self.get(x, name[-1]) for x in operands)), name[-1])

    def _mov(self, name, result, source):
        if isinstance(result, list):
            for i, half in enumerate(result):
                self.put(half, self.get(source, name[-1]) >> i * int(name[-1][1:]) // 2, f"b{int(name[-1][1:]) // 2}")
        elif isinstance(source, list):
            low, high = (self.get(x, name[-1]) for x in source)
            self.put(result, low | high << int(name[-1][1:]) // 2, name[-1])
        else:
            self._plain(name, result, source)

    def _mul(self, name, result, a, b, c=None):
        type = name[-1]
        bits = int(name[-1][1:])
        wide = f"{type[0]}{2 * bits}" if name[1] in ("hi", "wide") else type
        product = self.get(a, type).astype(_dtype(wide)) * self.get(b, type).astype(_dtype(wide))
        product, type = (product >> bits, type) if name[1] == "hi" else (product, wide)
        self.put(result, product if c is None else product + self.get(c, type), type)

    _mad = _mul

    def _shl(self, name, result, x, amount):
        x = self.get(x, name[-1])
        shift = operator.lshift if name[0] == "shl" else operator.rshift
        self.put(result, shift(x, np.minimum(self.get(amount, "u32"), 64).astype(x.dtype)), name[-1])

    _shr = _shl

    def _pair(self, low, high):
        return self.get(low, "u32").astype("u8") | self.get(high, "u32").astype("u8") << 32

    def _shf(self, name, result, low, high, amount):
        assert name[2] == "wrap"
        pair = self._pair(low, high)
        amount = self.get(amount, "u32") & 31
        self.put(result, pair << amount >> 32 if name[1] == "l" else pair >> amount, "u32")

    def _bfe(self, name, result, x, start, length):
        bits = int(name[-1][1:])
        self.put(result, self.get(x, name[-1]) << bits - int(start) - int(length) >> bits - int(length), name[-1])

    def _prmt(self, name, result, a, b, selector):
        pair = self._pair(a, b)
        selector = self.get(selector.rstrip("U"), "u32")
        word = 0
        for i in range(4):
            byte = pair >> (selector >> 4 * i & 7) * 8 & 255
            word = word | np.where(selector >> 4 * i & 8, (byte >> 7) * 255, byte) << 8 * i
        self.put(result, word, "u32")

    def _dp4a(self, name, result, a, b, c):
        assert name[1:] == ["s32", "s32"]
        a, b = (self.get(x, "u32").copy().view("i1").reshape(-1, 4).astype(int) for x in (a, b))
        self.put(result, (a * b).sum(1) + self.get(c, "s32"), "s32")

    def _setp(self, name, result, a, b):
        a = self.get(a, name[-1])
        b = self.get(b, name[-1])
        test = name[1]
        unordered = (a != a) | (b != b)
        held = getattr(operator, test[:2])(a, b) if test not in ("nan", "num") else np.full(len(a), test == "num")
        self.put(result, held | unordered if test[2:] in ("u", "n") else held & ~unordered, "pred")

    def _selp(self, name, result, a, b, test):
        self.put(result, np.where(self.get(test, "pred"), self.get(a, name[-1]), self.get(b, name[-1])), name[-1])

    def _cvt(self, name, result, *sources):
        values = [self.get(x, name[-1]) for x in sources]
        if name[-2] == "f16x2":
            self.put(result, np.stack(values[::-1], 1).astype("f2").view("u4")[:, 0], "u32")
        elif name[1] == "rzi":
            limits = np.iinfo(_dtype(name[-2]))
            self.put(result, np.nan_to_num(values[0].astype(float)).clip(limits.min, limits.max), name[-2])
        else:
            self.put(result, values[0], name[-2])

    def _places(self, name, address, count):
        """An array of the instruction's type, and each thread's first place in it."""
        base, _, offset = address[1:-1].partition("+")
        addresses = self.get(base, "s64") + int(offset or 0)
        dtype = _dtype(name[-1])
        array = self.memory[int(addresses[0]) >> 32]
        offsets = addresses - (addresses[0] >> 32 << 32)
        assert (array.ndim == 2) == (name[1] == "shared")
        assert offsets.min() >= 0 and offsets.max() + count * dtype.itemsize <= array.shape[-1], "outside its array"
        assert not (offsets % (count * dtype.itemsize)).any(), "misaligned"
        offsets += self.workgroup[self.active].astype(int) * array.shape[1] if array.ndim == 2 else 0
        if "nc" not in name:  # those loads are of arrays that the kernel never writes
            self._note(name, int(addresses[0]) >> 32, offsets // 4, -(-count * dtype.itemsize // 4))
        return array.reshape(-1).view(dtype), offsets // dtype.itemsize

    def _note(self, name, array, words, count):
        known = self.uses["shared" if "shared" in name else "global"]
        stamps = self.stamps[self.active]
        uses = known[array] = known.get(array) or _Uses(self.memory[array])
        stamps = stamps & ~_THREAD | _ATOMIC if name[0] == "atom" else stamps
        (uses.read if name[0] == "ld" else uses.write)(
            (words[:, None] + np.arange(count)).ravel(), stamps.repeat(count)
        )

    def _ld(self, name, results, address):
        if name[1] == "param":
            return self.put(results, self.get(address[1:-1], "u64"), "u64")
        results = results if isinstance(results, list) else [results]
        numbers = self.numbers
        arrays = self.get(address[1:-1].partition("+")[0], "u64") >> 32
        for some in [numbers] if (arrays == arrays[0]).all() else [numbers[arrays == n] for n in np.unique(arrays)]:
            self.choose(some)
            array, places = self._places(name, address, len(results))
            for i, result in enumerate(results):
                self.put(result, array[places + i], name[-1])
        self.choose(numbers)
        return None

    def _st(self, name, address, values):
        values = values if isinstance(values, list) else [values]
        array, places = self._places(name, address, len(values))
        for i, value in enumerate(values):
            array[places + i] = self.get(value, name[-1])

    def _atom(self, name, result, address, value):
        (array, places) = self._places(name, address, 1)
        before = np.zeros(len(self.numbers), "u4")
        for i, (place, x) in reversed(list(enumerate(zip(places, self.get(value, name[-1]))))):
            before[i] = array[place]
            array[place] = _PLAIN[name[2]](array[place], x)
        self.put(result, before, "u32")

    def _mma(self, name, results, a, b, c):
        """The layout of fragments is that of the manual's section on mma.m16n8k16."""
        assert ".".join(name[3:]) == "m16n8k16.row.col.f32.f16.f16.f32"
        assert (self.numbers.reshape(-1, 32) % 32 == np.arange(32)).all(), "a warp is split"
        group, within = np.divmod(np.arange(32), 4)
        warps = len(self.numbers) // 32
        left = np.zeros((warps, 16, 16))
        right = np.zeros((warps, 16, 8))
        for i in range(8):
            half = self.get(a[i // 2], "u32").copy().view("f2")[i % 2 :: 2].reshape(warps, 32)
            left[:, group + (0 if i < 2 or 4 <= i < 6 else 8), 2 * within + i % 2 + (8 if i >= 4 else 0)] = half
        for i in range(4):
            half = self.get(b[i // 2], "u32").copy().view("f2")[i % 2 :: 2].reshape(warps, 32)
            right[:, 2 * within + i % 2 + (8 if i >= 2 else 0), group] = half
        product = left @ right
        sums = [product[:, group + i // 2 * 8, 2 * within + i % 2].ravel() + self.get(c[i], "f32") for i in range(4)]
        for result, total in zip(results, sums):
            self.put(result, total, "f32")
