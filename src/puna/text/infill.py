"""Fill-in-the-middle prompts, for models trained on code."""

from puna.errors import UnsupportedError
from puna.text.tokenizer import Tokenizer

# The tokens before the prefix, the suffix and the middle: the file's names for them, and else their usual spellings.
_ROLES = (("fim_pre", "fim_suf", "fim_mid"), ("prefix", "suffix", "middle"))
_SPELLINGS = (
    *(
        tuple(form.format(part) for part in ("prefix", "suffix", "middle"))
        for form in ("<|fim_{}|>", "<fim_{}>", "<fim-{}>", "<|code_{}|>", "<|{}|>")
    ),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
    ("<PRE>", "<SUF>", "<MID>"),
)


def infill_prompt(tokenizer: Tokenizer, prefix: str, suffix: str) -> list[int]:
    """The tokens that ask for the text between two others. Neither can spell a control token."""
    vocabulary = tokenizer.vocabulary
    for table, candidates in ((vocabulary.roles, _ROLES), (vocabulary.ids, _SPELLINGS)):
        for names in candidates:
            if all(name in table for name in names):
                before, between, after = (table[name] for name in names)
                opening = [vocabulary.roles["bos"]] if tokenizer.add_bos else []
                return tokenizer.tokenize_parts([*opening, before, prefix, between, suffix, after])
    raise UnsupportedError("the model has no fill-in-the-middle tokens; leave out the suffix, or use a code model")
