"""GGUF files as keys and arrays, to change and write again."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fuzz.mutations import INTEGERS, REALS, WORDS, mutated_text
from puna import gguf
from puna.gguf import packing
from puna.gguf.header import TensorEntry
from puna.quant import FORMATS
from puna.quant.random import random_weights

_ALIGNMENT = 32


@dataclass
class Contents:
    """A tensor is a float32 array, or a tuple of its format, shape and bytes."""

    metadata: dict
    tensors: dict

    @classmethod
    def read(cls, path):
        file = gguf.read(path)
        stored = file.tensors.items()
        return cls(dict(file.metadata), {name: x.format.decode(x.data).reshape(x.shape) for name, x in stored})

    def write(self, path):
        table = []
        data = bytearray()
        for name, tensor in self.tensors.items():
            format, shape, stored = tensor if type(tensor) is tuple else (FORMATS["F32"], tensor.shape, tensor)
            table.append(TensorEntry(name, shape, format.id, len(data)))
            data += stored.tobytes() + bytes(-stored.nbytes % _ALIGNMENT)
        metadata = {key: _packed(value) for key, value in self.metadata.items() if value is not None}
        header = packing.header(metadata, table)
        Path(path).write_bytes(header + bytes(-len(header) % _ALIGNMENT) + data)
        return Path(path)

    def copy_tensors(self, old, new):
        """From under one prefix to under another."""
        self.tensors |= {new + name[len(old) :]: x for name, x in self.tensors.items() if name.startswith(old)}

    def change_key(self, case, key):
        self.metadata[key] = _other_value(case, self.metadata.get(key))
        return key, self.metadata[key]

    def change_tensor(self, case):
        if not self.tensors:
            return "no tensor is left"
        name = case.choice(list(self.tensors))
        if type(old := self.tensors.pop(name)) is tuple:
            return name, "removed"
        format = FORMATS[case.choice(sorted(FORMATS))]
        match case.randrange(6):
            case 0:
                return name, "removed"
            case 1:
                self.tensors[other := case.choice(_relatives(case, name))] = old
                self.tensors |= {name: old} if case.random() < 0.7 else {}
                return name, "also or instead", other
            case 2 if old.shape[-1] % format.block == 0:
                blocks = random_weights(format, old.shape, np.random.default_rng(0))
                self.tensors[name] = format, old.shape, blocks
                return name, format.name
            case 3:
                self.tensors[name] = np.full_like(old, value := case.choice([0, -1, 1e30, math.inf, math.nan]))
                return name, "filled with", value
        self.tensors[name] = np.resize(old, shape := other_shape(case, old.shape))
        return name, shape


def other_shape(case, shape):
    axis = case.randrange(len(shape))
    length = case.choice([1, 2, shape[axis] + 1, 2 * shape[axis], shape[axis] // 2 or 1])
    resized = (*shape[:axis], length, *shape[axis + 1 :])
    return case.choice([resized, resized, shape[::-1], shape[1:] or (1,), (math.prod(shape),), (2, *shape[-3:])])


def _relatives(case, name):
    stem = name.rpartition(".")[0]
    renumbered = "".join(case.choice("0129") if letter.isdigit() else letter for letter in name)
    return [f"{stem}.bias", f"{stem}.scale", f"{stem}_norm.weight", stem or "a", renumbered, renumbered]


def _other_value(case, value):
    """Mostly of its own type."""
    if value is None or case.random() < 0.2:
        lists = [[], ["a"], [0], [1, 2], [2, 0, 1, 4], [0.5], [True, False], np.uint8([1, 2, 3])]
        return case.choice(case.choice([INTEGERS, REALS, WORDS, lists, [None, True, False]]))
    match value:
        case bool():
            return not value
        case int():
            near = [value + 1, value - 1, 2 * value, value // 2, [value], [value, 0], [value, 2 * value] * 4]
            return case.choice(case.choice([INTEGERS, near]))
        case float():
            return case.choice(REALS)
        case str():
            return mutated_text(case, value)
    items = value.tolist() if isinstance(value, np.ndarray) else list(value)
    if not items or case.random() < 0.25:
        return case.choice([items[:1], items[1:], items[:-1], items[::-1], items * 2, items[:1] * len(items)])
    for at in case.choices([0, 1, 2, -1, *case.choices(range(len(items)), k=6)], k=case.choice([1, 2, 8])):
        kind = type(items[0])
        odd = {str: [*WORDS, "<0x0>", "<0xZZ>", "a b c", "▁"], int: [*range(-1, 8), 2**31 - 1]}.get(kind, REALS)
        items[at % len(items)] = kind(case.choice(case.choice([odd, items])))
    return np.array(items).astype(value.dtype) if getattr(value, "dtype", None) == np.uint8 else items


def _packed(value):
    """In types that are wide enough, and without what GGUF cannot hold."""

    def plain(item):
        if isinstance(item, str):
            return item.encode(errors="replace").decode()
        return max(-(2**63), min(item, 2**63 - 1)) if type(item) is int else item

    if isinstance(value, list):
        items = list(map(plain, value))
        return packing.pack(items if not items or isinstance(items[0], str) else np.array(items))
    return packing.pack(plain(value) if isinstance(value, str) else np.array(plain(value))[()])
