"""Fill-in-the-middle prompts, for models trained on code."""

from collections.abc import Sequence

from puna.errors import UnsupportedError
from puna.text.tokenizer import Tokenizer
from puna.text.vocabulary import Vocabulary

# The FIM tokens that precede the prefix, the suffix and the middle: their names in GGUF, and their usual spellings.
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
_SNIPPET = "\n\n--- snippet ---\n\n"  # what llama.cpp puts before a file, for a model that has no token for it


def infill_prompt(
    tokenizer: Tokenizer, prefix: str, suffix: str, middle: str = "", files: Sequence[tuple[str, str]] = ()
) -> list[int]:
    """The prompt that asks for the text between `prefix` and `suffix`. That text begins with `middle`.

    `files` are the names and texts of others in the project. No text can spell a control token.
    """
    vocabulary = tokenizer.vocabulary
    for table, candidates in ((vocabulary.roles, _ROLES), (vocabulary.ids, _SPELLINGS)):
        for names in candidates:
            if all(name in table for name in names):
                before, between, after = (table[name] for name in names)
                return tokenizer.tokenize_parts(
                    [*tokenizer.opening, *_project(vocabulary, files), before, prefix, between, suffix, after, middle]
                )
    raise UnsupportedError("the model has no fill-in-the-middle tokens; leave out the suffix, or use a code model")


def _project(vocabulary: Vocabulary, files: Sequence[tuple[str, str]]) -> list[str | int]:
    """As in llama.cpp, the project and the file being written have made-up names."""
    if not files:
        return []
    project = vocabulary.end_token("fim_rep")
    separator = vocabulary.end_token("fim_sep")
    parts: list[str | int] = [] if project is None else [project, "myproject\n"]
    if separator is None:
        return [*parts, "".join(_SNIPPET + text for _, text in files)]
    return parts + [part for name, text in [*files, ("filename", "")] for part in (separator, f"{name}\n{text}")]
