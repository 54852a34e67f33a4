"""How often constrained output is complete and valid, and what the constraint costs.

python benchmarks/structured.py schemas MODEL [--first 0] [--count 200] [--repeat-penalty 1]
python benchmarks/structured.py speed MODEL
python benchmarks/structured.py first MODEL
"""

import argparse
import itertools
import json
import random
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jsonschema

import puna

_KEYS = ["name", "age", "city", "title", "price", "tags", "owner", "status", "score", "id", "note", "items", "größe"]
_LEAVES = [
    {"type": "string"},
    {"type": "string", "minLength": 2, "maxLength": 12},
    {"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"},
    *({"type": "string", "format": name} for name in ("date", "date-time", "email", "uuid", "ipv4")),
    {"type": "integer"},
    {"type": "integer", "minimum": -5, "maximum": 120},
    {"type": "integer", "exclusiveMinimum": 0, "multipleOf": 5, "maximum": 500},
    {"type": "number"},
    {"type": "number", "minimum": 0.5, "exclusiveMaximum": 9.5},
    {"type": "boolean"},
    {"type": ["string", "null"]},
    {"enum": ["red", "green", "café", 3, None]},
    {"const": "v1"},
]


def varied_schema(seed):
    generator = random.Random(seed)
    definitions = {}

    def record(depth):
        keys = generator.sample(_KEYS, generator.randint(1, 4))
        required = [key for key in keys if generator.random() < 0.8]
        closed = {"additionalProperties": False} if generator.random() < 0.5 else {}
        return {"type": "object", "properties": {key: value(depth) for key in keys}, "required": required, **closed}

    def value(depth):
        match generator.randrange(16) if depth else None:
            case 0 | 1:
                return record(depth - 1)
            case 2:
                return {"type": "array", "items": value(depth - 1)}
            case 3:
                return {"type": "array", "items": value(depth - 1), "minItems": 1, "maxItems": 3}
            case 4:
                return {"type": "array", "prefixItems": [value(0), value(0)], "items": False, "minItems": 2}
            case 5:
                return {"anyOf": [value(depth - 1), value(depth - 1)]}
            case 6:
                return {"type": "object", "additionalProperties": value(0), "maxProperties": 3}
            case 7:
                name = f"part{generator.getrandbits(24)}"
                definitions[name] = record(depth - 1)
                definitions[name]["properties"]["next"] = {"anyOf": [{"$ref": f"#/$defs/{name}"}, {"type": "null"}]}
                return {"$ref": f"#/$defs/{name}"}
            case 8 if generator.random() < 0.3:
                return {"oneOf": [{"type": "boolean"}, {"allOf": [{"type": "integer"}, {"minimum": 7}]}]}
        return generator.choice(_LEAVES)

    root = record(2) if seed % 5 else value(2)
    return root | {"$defs": definitions} if definitions else root


def check_schemas(model, first, count, repeat_penalty):
    def outcome(seed):
        schema = varied_schema(seed)
        prompt = f"Write one short example in JSON for this schema:\n{json.dumps(schema, ensure_ascii=False)}"
        try:
            reply = model.chat(prompt, schema=schema, seed=seed, max_tokens=400, repeat_penalty=repeat_penalty)
        except puna.RequestError as error:
            print(f"{seed}: {error}")
            return "refused"
        if reply.finish_reason != "stop":
            print(f"{seed}: ...{reply.text[-100:]}")
            return reply.finish_reason
        jsonschema.validate(json.loads(reply.text), schema, format_checker=jsonschema.FormatChecker())
        return "valid"

    with ThreadPoolExecutor(16) as pool:
        print(dict(Counter(pool.map(outcome, range(first, first + count)))))


_FIELDS = ("is_available_for_delivery", "requires_a_signature", "contains_fragile_items", "was_paid_in_advance")
_CASES = {
    "free": {"ignore_eos": True},
    "one long string": {"schema": {"type": "string", "minLength": 2000}},
    "array of numbers": {"schema": {"type": "array", "items": {"type": "integer", "maximum": 999}, "minItems": 200}},
    "forced keys": {
        "schema": {
            "type": "array",
            "items": {
                "properties": {key: {"type": "boolean"} for key in _FIELDS},
                "required": _FIELDS,
                "type": "object",
            },
            "minItems": 20,
        }
    },
}


def compare_speed(model, rounds=9, tokens=96):
    """The cases take turns, and each round is compared with its own free run, since the machine's speed drifts."""
    rates = {name: [] for name in _CASES}
    for seed in range(rounds):
        for name, options in _CASES.items():
            pieces = model.chat("Describe a parcel at length.", stream=True, seed=seed, max_tokens=tokens, **options)
            next(pieces)
            start = time.perf_counter()
            count = sum(len(piece.tokens) for piece in pieces)
            rates[name].append(count / (time.perf_counter() - start))
    for name, found in rates.items():
        ratio = statistics.median(rate / free for rate, free in zip(found, rates["free"]))
        print(f"{name:18} {statistics.median(found):6.1f} tokens a second, {ratio:.3f} of free")


def time_first_requests(path, rounds=3):
    """The first request of each kind after a load and a plain chat, and then a second one with another schema."""

    def options(kind, number):
        members = {"text": {"type": "string"}, "count": {"type": "integer", "maximum": 9 + number}}
        schemas = [{"type": "object", "properties": members | {f"on{i}": {"type": "boolean"}}} for i in range(20)]
        tools = [{"name": f"f{i}", "parameters": each} for i, each in enumerate(schemas)]
        return {"schema": schemas[0]} if kind == "schema" else {"tools": tools[: 1 if kind == "tool" else None]}

    numbers = itertools.count()  # no schema may be in a cache
    for kind in ("schema", "tool", "20 tools"):
        seconds = [[], []]
        for _ in range(rounds):
            with puna.load(path, speculate=False) as model:
                model.chat("Hi", max_tokens=1)
                for found in seconds:
                    start = time.perf_counter()
                    reply = model.chat("Hi", max_tokens=1, **options(kind, next(numbers)))
                    found.append(time.perf_counter() - start - reply.usage.prompt_seconds)
        first, second = (1000 * statistics.median(found) for found in seconds)
        print(f"{kind:10} {first:6.1f} ms besides the prefill, and then {second:6.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["schemas", "speed", "first"])
    parser.add_argument("model")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--repeat-penalty", type=float)
    arguments = parser.parse_args()
    if arguments.job == "first":
        time_first_requests(arguments.model)
        return
    # Guessing ahead would favour whichever text repeats itself most.
    with puna.load(arguments.model, speculate=False) as model:
        if arguments.job == "schemas":
            check_schemas(model, arguments.first, arguments.count, arguments.repeat_penalty)
        else:
            compare_speed(model)


if __name__ == "__main__":
    main()
