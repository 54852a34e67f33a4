"""Changes to bytes, texts and JSON values that keep most of their structure."""

import json
import math
import re
import sys

INTEGERS = [0, 1, -1, 2, -2, 3, 64, 129, 4097, 2**16, 2**24, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**63 - 1, 2**63]
INTEGERS += [2**64, -(2**31) - 1, -(2**63) - 1, 10**30, 10**400]
REALS = [0.0, -0.0, 0.5, 1.0, -1.5, 1e-45, 5e-324, 1e-9, 1e6, 1e30, 1e39, 1e308, math.inf, -math.inf, math.nan]
# None begins with a slash, since some of what is mutated names a file to write.
WORDS = ["", " ", "\n", "\r\n", "\0", "\ud800", "\udcff", "\ufeff", "²", "٣", "İ", "🦙", "\u2028", "\x1b", "\U0010ffff"]
WORDS += ["a", "0", "-1", "1e999", "nan", "9" * 5000, "true", "null", ".", "..", "~none", "%s", "{}", "{{", "\\", '"']
WORDS += ["<|im_end|>", "<__media__>", "<think>", "data:,"]
LONG = 200_000  # characters or items: too many for any work that grows with their square


def parts_of(text):
    return re.findall(r"(?s)\w+|\s+|.", text)


def mutated_bytes(random, data, within=None):
    """`within` is how many of the first bytes are worth changing."""
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 2, 4])):
        at = random.randrange(min(within or len(data), len(data)) + 1)
        size = random.choice([1, 2, 4, 8])
        match random.randrange(8):
            case 0:
                del data[at : random.choice([at + size, None])]
            case 1:
                data[at:at] = random.randbytes(size)
            case 2 | 3:
                data[at : at + size] = (random.choice(INTEGERS) % 256**size).to_bytes(size, "little")
            case _:
                data[at : at + 1] = [byte ^ 1 << random.randrange(8) for byte in data[at : at + 1]]
    return bytes(data)


def mutated_text(random, text, words=()):
    """`words` are those of the text's language."""
    parts = parts_of(text)
    for _ in range(random.choice([1, 1, 2, 3])):
        start = random.randrange(len(parts) + 1)
        stop = start + random.choice([1, 1, 2, 3, 8])
        word = random.choice(random.choice([WORDS, words or WORDS]))
        match random.randrange(6):
            case 0:
                del parts[start:stop]
            case 1:
                parts.insert(random.randrange(len(parts) + 1), "".join(parts[start:stop]))
            case 2 if numbers := [i for i, part in enumerate(parts) if part.isdigit()]:
                parts[random.choice(numbers)] = str(random.choice(INTEGERS + REALS))
            case 3:
                parts[start : start + 1] = [word]
            case _:
                parts.insert(start, word)
    if random.random() < 0.03:
        start = random.randrange(len(parts) + 1)
        stretch = "".join(parts[start : start + random.choice([1, 2, 5, 20])]) or " "
        parts.insert(start, stretch * (random.choice([300, 3000, LONG]) // len(stretch)))
    return "".join(parts)


def mutated(random, value, others=()):
    """A copy of a JSON value in which a few parts differ. `others` are more values that may stand anywhere."""
    for _ in range(random.choice([1, 1, 1, 2, 3])):
        places = list(_places(value))
        path, old = random.choice(places[1:] or places)
        if others and random.random() < 0.3:
            new = random.choice(others)
        elif random.random() < 0.1:
            new = random.choice(places)[1]
        else:
            new = _alike(random, old) if random.random() < 0.7 else _unlike(random, old)
        value = _replaced(value, path, new)
    return value


def _places(value, path=()):
    """Only the ends of a long list count, or its items would outnumber all else."""
    yield path, value
    if isinstance(value, dict | list) and len(path) < 12:
        keys = list(value if isinstance(value, dict) else range(len(value)))
        for key in keys if len(keys) < (100 if isinstance(value, dict) else 12) else keys[:3] + keys[-3:]:
            yield from _places(value[key], (*path, key))


def _replaced(value, path, new):
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = _replaced(value[path[0]], path[1:], new)
    return copy


def _alike(random, value):
    match value:
        case bool():
            return not value
        case int():
            return random.choice(random.choice([INTEGERS, [value + 1, value - 1, 2 * value, value // 2, -value]]))
        case float():
            return random.choice(REALS)
        case str():
            return random.choice(WORDS) if random.random() < 0.4 else mutated_text(random, value)
        case list() | dict() if value and random.random() < 0.06:
            names = [f"k{number}" for number in range(random.choice([300, LONG // 5]))]
            return dict.fromkeys(names, random.choice([True, 1, "a"])) if isinstance(value, dict) else names
        case list() if value:
            many = random.choice([2, 2, 3, 70, 1 + LONG // 10 // len(value)]) if len(value) < 100 else 2
            return random.choice([[], value[1:], value[:-1], value[::-1], value * many])
        case dict() if value:
            key = random.choice(list(value))
            rest = {name: each for name, each in value.items() if name != key}
            return random.choice([{}, rest, rest, rest, value | {random.choice(WORDS): value[key]}])
    return _unlike(random, value)


def _unlike(random, value):
    if random.random() < 0.15:
        key = random.choice([None, "a", "items"])
        for _ in range(random.choice([1, 1, 40, 120, 400, 950, 3000])):
            value = {key: value} if key else [value]
        return value
    return random.choice(random.choice([INTEGERS, REALS, WORDS, [None, None, True, False, [], {}, [[]], [None], [""]]]))


def with_some(random, value, optional):
    """An object with a few of these fields besides its own."""
    return value | dict(random.sample(list(optional.items()), min(len(optional), random.choice([0, 1, 2, 3, 6]))))


def as_json(value):
    """As a careless client writes it, with NaN, numbers past any float, and lone surrogates."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(20 * limit)
    try:
        return json.dumps(value).replace("Infinity", "1e999")
    finally:
        sys.setrecursionlimit(limit)
