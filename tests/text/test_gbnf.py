import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from llguidance import LLTokenizer, TokenizerWrapper
from text import samples
from text.guides import accepts, allowed, guidance_for

from puna.errors import RequestError
from puna.text.grammar.lark import compiled
from puna.text.guide import Guides

# Whole characters only: llama.cpp also allows some byte sequences that are not UTF-8.
WORDS = ["".join(samples.BYTE_CHARACTERS[byte] for byte in word.encode()) for word in "éあア、一🦙"]
KEYS = samples.byte_level(["</s>", "<ctl>"], ["<think>"], ["Ġ Ġ"], WORDS, eos_token_id=263, bos_token_id=263)
TOKENIZER = samples.build(KEYS)
TOKENS = [*range(1, 128), *range(257, 264)]


class Bytewise:
    bos_token_id = None
    eos_token_id = TOKENIZER.eos

    def __init__(self, tokens):
        self.tokens = tokens

    def __call__(self, data):
        return [self.tokens.index(bytes([byte])) for byte in data]


def assert_same_language(grammars, tmp_path, count, length):
    """At each step of random walks, both allow the same characters, and agree on whether the text may end."""
    program = shutil.which("llama-quantize") or pytest.skip("llama.cpp is not on PATH")
    vocabulary = samples.save(KEYS, tmp_path / "vocabulary.gguf")
    command = [sys.executable, Path(__file__).with_name("gbnf_peer.py"), Path(program).resolve().parents[1], vocabulary]
    job = json.dumps({"grammars": grammars, "tokens": TOKENS, "count": count, "length": length})
    result = subprocess.run(command, input=job, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    # This is beneath the guide, which spells forced text in one way only.
    pieces = [TOKENIZER.piece(token, special=False) or b"\xff<%d>" % token for token in range(TOKENIZER.size)]
    library = LLTokenizer(TokenizerWrapper(Bytewise(pieces)))
    for grammar, walks in zip(grammars, json.loads(result.stdout), strict=True):
        initial = compiled(guidance_for(TOKENIZER, grammar=grammar).grammar, library)
        for walk in walks:
            matcher = initial.deep_copy()
            text = ""
            for theirs, token in walk:
                ours = [t for t in TOKENS[:-1] if matcher.validate_tokens([t])] + [263] * matcher.is_accepting()
                assert ours == theirs, f"after {text!r} in\n{grammar}"
                if token is not None:
                    matcher.consume_token(token)
                    text += TOKENIZER.detokenize([token])


def test_public_grammars_mean_what_they_do_in_llama_cpp(tmp_path):
    grammars = [path.read_text(encoding="utf-8") for path in sorted(samples.data("grammars").glob("*.gbnf"))]
    assert grammars
    assert_same_language(grammars, tmp_path, 12, 100)


def random_grammar(seed):
    """Few characters, so that neighbouring and rival terminals overlap as much as they can."""
    generator = random.Random(seed)

    def part(depth):
        kind = generator.randrange(7 if depth else 2)
        if kind < 2:
            return generator.choice(
                ['"a"', '"b"', '"ab"', '"aba"', '"bc"', "[ab]", "[b-c]", '"é"', '"c" root', '"a" x']
            )
        if kind == 2:
            return f"({part(depth - 1)} [abc]){generator.choice(['*', '+', '{2}', '{1,3}', '{2,}'])}"
        return f"({part(depth - 1)})?" if kind == 3 else f"({part(depth - 1)} {'|' * (kind == 4)} {part(depth - 1)})"

    return f'root ::= {part(3)} | "b"\nx ::= {part(2)} |\n "c"'


def test_random_grammars_mean_what_they_do_in_llama_cpp(tmp_path):
    assert_same_language([random_grammar(seed) for seed in range(150)], tmp_path, 4, 10)


def test_notation():
    grammar = (
        '\ufeff# A list.\r\nroot ::= (\r\n item "\\x2c"? # more\r\n){2} .\r\n\r\nitem ::= [^\\]a-y-] | "\\u00e9\\n"\r\n'
    )
    guidance = guidance_for(TOKENIZER, grammar=grammar)
    assert accepts(TOKENIZER, guidance, "z,é\n🦙")
    assert not any(accepts(TOKENIZER, guidance, text) for text in ("zz", "-z.", "]z.", "zb."))


def test_tokens():
    guidance = guidance_for(TOKENIZER, grammar='root ::= <think> !<ctl>* <[264]> "a"')
    (guide,) = Guides(TOKENIZER).make(guidance, 1)
    for token in (265, 104, 105, 264, 97):
        assert token in allowed(guide, TOKENIZER)
        guide.replay([token])
    assert guide.finished


def test_thousands_of_optional_parts_are_not_one_terminal():
    guidance = guidance_for(TOKENIZER, grammar='root ::= "x" many many many many\nmany ::= ' + '"a"? ' * 300)
    assert accepts(TOKENIZER, guidance, "x") and not accepts(TOKENIZER, guidance, "xb")


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("", "root is not defined"),
        ('root ::= "a"\nb ::= missing', "line 2: the rule missing"),
        ('root ::= "a', "unclosed"),
        ('root ::= "\\q"', "unknown escape"),
        ('root ::= "a"{3,2}', "repetition"),
        ("root ::= [z-a]", "backwards"),
        ("root ::= <nothing>", "not one of the model's tokens"),
        ("root ::= " + "(" * 99 + '"a"' + ")" * 99, "levels"),
        ("root ::= r0\n" + "".join(f"r{i} ::= r{i + 1}\n" for i in range(5000)) + 'r5000 ::= "a"', "levels"),
    ],
    ids=range(9),
)
def test_faults_are_named(grammar, cause):
    with pytest.raises(RequestError, match=cause):
        guidance_for(TOKENIZER, grammar=grammar)
