import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prompt_toolkit.utils import get_cwidth

from puna.cli.word_wrap import WordWrapper

SEEDED = settings(derandomize=True, deadline=None, max_examples=100)


def wrapped(text, columns, piece=3):
    wrapper = WordWrapper(lambda: columns)
    text += "\n"
    return "".join(wrapper.feed(text[i : i + piece]) for i in range(0, len(text), piece)).removesuffix("\n")


@SEEDED
@given(st.lists(st.text("ab.é", min_size=1, max_size=30)), st.integers(10, 40), st.integers(1, 9))
def test_words_break_where_textwrap_breaks_them(words, columns, piece):
    text = " ".join(words)
    assert wrapped(text, columns, piece) == textwrap.fill(text, columns - 1, break_long_words=False)


@SEEDED
@given(st.lists(st.sampled_from(["漢", "字。", "「か」", "한", "🙂", "e\u0301 ", "word ", "\n"])), st.integers(10, 40))
def test_wide_text_fits_and_loses_nothing(parts, columns):
    text = "".join(parts)
    lines = wrapped(text, columns).split("\n")
    assert "".join("".join(lines).split()) == "".join(text.split())
    assert all(get_cwidth(line) < columns for line in lines)
    assert not any(line.startswith(("。", "」", "\u0301")) or line.endswith("「") for line in lines)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("一二三四五六七", "一二三四五\n六七"),
        ("  one\n\n\tt two", "  one\n\n\tt\ntwo"),
        ("```\nx = 1 + 2 + 3 + 4\n```\none two three", "```\nx = 1 + 2 + 3 + 4\n```\none two\nthree"),
    ],
)
def test_indents_and_code_are_kept(text, expected):
    assert wrapped(text, 12) == expected


def test_a_terminal_of_unknown_size_is_left_to_fold():
    assert wrapped("word " * 50, 0) == "word " * 50
