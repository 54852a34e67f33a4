r"""How each BPE vocabulary cuts text into words, under the names that GGUF files use.

Each pattern in turn cuts the pieces left by the one before, and both its matches and the gaps between them are kept.
Patterns are spelled as in the makers' tokenizer.json, so that `identify` can recognize them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from puna.errors import UnsupportedError


@dataclass(frozen=True)
class Pretokenizer:
    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is in the vocabulary skips the merges
    add_bos: bool = False  # for files that do not say
    byte_level: bool = True  # otherwise tokens are spelled as in SentencePiece

    def linear_patterns(self) -> list[str]:
        """The patterns, with those that take quadratic time on a long run replaced."""
        return [step for pattern in self.patterns for step in _LINEAR.get(pattern, (pattern,))]


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s+(?!\S)|\s+"
_BREAKS = r"\s*[\r\n]+"
_DIGIT = r"\p{N}"
_TRIPLE = r"\p{N}{1,3}"
_NUMBER = r"\p{N}+"
_UPPER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}"
_LOWER = r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_PUNCTUATION = r"[\p{P}!-/:-@\[-`{-~]"
_LINES = r"[^\n]+|[\n]+"
_THOUSANDS = r"\d{1,3}(?=(?:\d{3})*\b)"
_LEADING_DIGITS = r"\A\d{1,2}(?=(?:\d{3})*\z)"
_GROUPED_NUMBER = (_NUMBER, _LEADING_DIGITS, r"\d{3}")
_LINEAR = {r"\s+$": (r"(?<!\s)\s+$",), _THOUSANDS: (r"(?<!\d)\d+\b", _LEADING_DIGITS)}

_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|{_SPACES}"
_BLOOM = r" ?[^(\s|[.,!?…。，、।۔،])]+"
_DEEPSEEK_CJK = "[一-龥ࠀ-一가-\ud7ff]+"
_DEEPSEEK_LETTERS = (
    r"\s?[A-Za-zµÀ-ÖØ-öø-ƺƼ-ƿǄ-ʓʕ-ʯͰ-ͳͶͷͻ-ͽͿΆΈ-ΊΌΎ-ΡΣ-ϵϷ-ҁҊ-ԯԱ-ՖႠ-ჅᎠ-Ᏽᏸ-ᏽᲐ-ᲺᲽ-Ჿᴀ-ᴫᵫ-ᵷᵹ-ᶚḀ-ἕἘ-Ἕ"
    "ἠ-ὅὈ-Ὅὐ-ὗὙὛὝὟ-ώᾀ-ᾴᾶ-ᾼιῂ-ῄῆ-ῌῐ-ΐῖ-Ίῠ-Ῥῲ-ῴῶ-ῼℂℇℊ-ℓℕℙ-ℝℤΩℨK-ℭℯ-ℴℹℼ-ℿⅅ-ⅉⅎↃↄⰀ-ⱻⱾ-ⳤⳫ-ⳮⳲⳳꙀ-ꙭꚀ-ꚛ"
    "Ꜣ-ꝯꝱ-ꞇꞋ-ꞎꭰ-ꮿﬀ-ﬆﬓ-ﬗＡ-Ｚａ-ｚ𐐀-𐑏𐒰-𐓓𐓘-𐓻𐲀-𐲲𐳀-𐳲𑢠-𑣟𞤀-𞥃]+"
)
_DEEPSEEK3 = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"""
    rf"|{_BREAKS}|{_SPACES}"
)
_HAN_AND_KANA = "[一-龥\u3040-ゟ゠-ヿ]+"
_AFMOE_SCRIPTS = (
    "[\u4e00-\u9fff\u3400-\u4dbf\uf900-\ufaff\u3040-\u30ff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0eff\u1780-\u17ff"
    "\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff]+"
)
_YOUTU_SCRIPTS = f"[가-힣ㄱ-ㆎ]+|[！…“”‘’—：；，、-〿︰-﹏]+|[ㄅ-ㄯ]+|{_HAN_AND_KANA}"
_JAIS2_SPACES = "".join(rf"\s{{{1 << power}}}(?!\S)|" for power in range(9, 1, -1)) + r"\s{1,2}(?!\S)|\s{1}"
_BAILING = rf"'(?i:[sdmt]|ll|ve|re)|{_LEAD}+\p{{L}}+|\p{{N}}|{_SYMBOLS}+[\r\n]*|\s*[\r\n]|{_SPACES}"


def _gpt4(
    digits: str,
    word: str = r"\p{L}+",
    symbols: str = _SYMBOLS + r"[\r\n]*",
    breaks: str = _BREAKS,
    spaces: str = _SPACES,
) -> str:
    """GPT-4's pattern, of which most recent ones are variations."""
    return "|".join((_CONTRACTION, _LEAD + word, digits, symbols, breaks, spaces))


def _cased(digits: str, ending: str = _CONTRACTION + "?", letters: str = "", trail: str = r"[\r\n/]*") -> str:
    """GPT-4o's pattern, which also cuts where the letter case changes."""
    upper = f"[{_UPPER}{letters}]"
    lower = f"[{_LOWER}{letters}]"
    words = (f"{_LEAD}{upper}*{lower}+{ending}", f"{_LEAD}{upper}+{lower}*{ending}")
    return "|".join((*words, digits, _SYMBOLS + trail, _BREAKS, _SPACES))


# Names that share a row behave alike. A converter writes the first.
_ROWS = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum modern-bert roberta-bpe "
    "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": Pretokenizer((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Pretokenizer((_DIGIT, _GPT2)),
    "falcon": Pretokenizer((_PUNCTUATION + "+", _GPT2, "[0-9][0-9][0-9]")),
    "default": Pretokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, _NUMBER, "[0-9][0-9][0-9]")),
    "chameleon": Pretokenizer(
        ("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]|    |  ", _DIGIT, _PUNCTUATION, _GPT2), add_bos=True
    ),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 pixtral midm-2.0 lfm2 jina-v5-nano": Pretokenizer(
        (_gpt4(_TRIPLE),), whole_words=True, add_bos=True
    ),
    "dbrx smaug-bpe glm4 chatglm-bpe": Pretokenizer((_gpt4(_TRIPLE),)),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 megrez stablelm2 hunyuan solar-open grok-2": Pretokenizer((_gpt4(_DIGIT),)),
    "qwen35": Pretokenizer((_gpt4(_DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),)),
    "jais-2": Pretokenizer((_gpt4(_TRIPLE, spaces=_JAIS2_SPACES),)),
    "seed-coder": Pretokenizer((_gpt4(r"\p{N}{1}", symbols=r" ?[^\s\p{L}\p{N}\r\n]+"),)),
    "exaone-moe": Pretokenizer(
        (_gpt4(_DIGIT, r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+", _SYMBOLS + r"[\r\n/]?", r"\s*[\r\n]"),)
    ),
    "laguna": Pretokenizer((_LINES, _gpt4(_DIGIT))),
    "minicpm5": Pretokenizer((_TRIPLE, _gpt4(_NUMBER)), whole_words=True),
    "bailingmoe bailingmoe2 llada-moe": Pretokenizer((_BAILING,)),
    "gpt-4o llama4 kanana2 talkie minimax-m2": Pretokenizer((_cased(_TRIPLE),)),
    "granite-embed-multi-97m": Pretokenizer((_cased(_TRIPLE),), whole_words=True),
    "tekken": Pretokenizer((_cased(_DIGIT, ending=""),), whole_words=True, add_bos=True),
    "tiny_aya cohere2moe": Pretokenizer((_THOUSANDS, _cased(_TRIPLE))),
    "youtu": Pretokenizer((_YOUTU_SCRIPTS, _cased(_DIGIT)), whole_words=True),
    "kimi-k2": Pretokenizer((r"[\p{Han}]+|" + _cased(_TRIPLE, letters=r"&&[^\p{Han}]", trail=r"[\r\n]*"),)),
    "deepseek-llm": Pretokenizer(
        (r"[\r\n]", _DEEPSEEK_LETTERS, r"\s?[!-/:-~！-／：-～‘-‟　-。]+", r"\s+$", _DEEPSEEK_CJK, _NUMBER)
    ),
    "deepseek-coder": Pretokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)),
    "deepseek-v3 hunyuan-dense joyai-llm": Pretokenizer((_TRIPLE, _HAN_AND_KANA, _DEEPSEEK3)),
    "afmoe": Pretokenizer((*_GROUPED_NUMBER, _AFMOE_SCRIPTS, _DEEPSEEK3)),
    "superbpe": Pretokenizer(_GROUPED_NUMBER),
    "bloom poro-chat gpt3-finnish": Pretokenizer((_BLOOM,)),
    "viking": Pretokenizer((_BLOOM, _DIGIT)),
    "gemma4 granite-embed-multi-311m": Pretokenizer((_LINES,), add_bos=True, byte_level=False),
    "sarvam-moe": Pretokenizer((_LINES,), byte_level=False),
}
PRETOKENIZERS = {name: row for names, row in _ROWS.items() for name in names.split()}

# A token and its id that identify a vocabulary. Fine-tuned models keep them.
_LANDMARKS = {
    (0, ">>TITLE<<"): "falcon",
    (1, "<fim_prefix>"): "starcoder",
    (1, "<|padding|>"): "olmo",  # GPT-NeoX's
    (3, "[INST]"): "tekken",
    (32013, "<｜begin▁of▁sentence｜>"): "deepseek-coder",
    (50256, "<|endoftext|>"): "gpt-2",
    (100000, "<｜begin▁of▁sentence｜>"): "deepseek-llm",
    (100256, "<|reg_extra|>"): "stablelm2",
    (100257, "<|endoftext|>"): "dbrx",  # GPT-4's, which StableLM 2 cuts differently
    (128000, "<|begin_of_text|>"): "llama-bpe",
    (151643, "<|endoftext|>"): "qwen2",
    (200000, "<|begin_of_text|>"): "llama4",
    (248044, "<|endoftext|>"): "qwen35",
    (255000, "<|START_OF_TURN_TOKEN|>"): "command-r",
}


def recognize(tokens: Sequence[str]) -> str | None:
    """The name of the pre-tokenizer that goes with a well-known vocabulary."""
    return next((name for (id, text), name in _LANDMARKS.items() if text in tokens[id : id + 1]), None)


def identify(tokenizer_json: Mapping[str, Any]) -> str:
    """The name of the pre-tokenizer that a byte-level tokenizer.json describes."""
    steps = _steps(tokenizer_json.get("pre_tokenizer"), "pretokenizers")
    kinds = [step.get("type") for step in steps]
    # GGUF cannot record NFC, which changes only text that was typed with separate accents.
    normalizers = [step.get("type") for step in _steps(tokenizer_json.get("normalizer"), "normalizers")]
    if "ByteLevel" in kinds and normalizers in ([], ["NFC"]):
        patterns = tuple(pattern for step in steps for pattern in _patterns(step))
        names = [name for name, row in PRETOKENIZERS.items() if row.byte_level and row.patterns == patterns]
        whole_words = bool(tokenizer_json.get("model", {}).get("ignore_merges"))
        if names:
            return min(names, key=lambda name: PRETOKENIZERS[name].whole_words != whole_words)
    raise UnsupportedError(
        f"tokenizer.json cuts text into words in a way that GGUF has no name for (steps: {normalizers + kinds})"
    )


def _steps(component: Any, key: str) -> list[dict[str, Any]]:
    if not isinstance(component, dict):
        return []
    if component.get("type") == "Sequence":
        return [step for child in component.get(key, ()) for step in _steps(child, key)]
    return [component]


def _patterns(step: dict[str, Any]) -> list[str | None]:
    """The patterns that do what a step does. None stands for a step that no pattern expresses."""
    match step:
        case {"type": "ByteLevel"} if not step.get("add_prefix_space"):
            return [_GPT2] if step.get("use_regex", True) else []
        case {"type": "Digits"}:
            return [_DIGIT if step.get("individual_digits") else _NUMBER]
        case {"type": "Punctuation", "behavior": "Contiguous"}:
            return [_PUNCTUATION + "+"]
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated"} | {
            "type": "Split",
            "pattern": {"Regex": str(pattern)},
            "behavior": "Removed",
            "invert": True,
        }:
            return [pattern.replace("\r", r"\r").replace("\n", r"\n")]
    return [None]
