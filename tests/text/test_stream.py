import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from text.samples import build, byte_level, pieces

from puna.errors import RequestError
from puna.text import TextStream

BYTES = build(byte_level(["<c>"], words=["ab", "aab", "bab"]))
PIECES = build(pieces(["▁Hello", "▁"]))
TOKENS = st.sampled_from([*b"ab", *"é".encode(), 256, 257, 258, 259])


@settings(derandomize=True, max_examples=1000, deadline=None, database=None)
@given(st.lists(TOKENS, max_size=30), st.lists(st.text("abé\ufffd", min_size=1, max_size=6), max_size=3))
def test_the_stream_is_the_text_up_to_the_first_stop(tokens, stops):
    whole = BYTES.detokenize(tokens)
    found = [(whole.index(stop) + len(stop), whole.index(stop)) for stop in stops if stop in whole]
    stream = TextStream(BYTES, stops)
    text = "".join(map(stream.push, tokens)) + stream.finish()
    assert (text, stream.stopped) == (whole[: min(found)[1]] if found else whole, bool(found))


def test_text_is_held_only_while_it_is_uncertain():
    stream = TextStream(BYTES, "aab!")
    assert [stream.push(byte) for byte in "xaaabéa".encode()] == ["x", "", "", "a", "", "", "aabé", ""]
    assert (stream.finish(), stream.stop) == ("a", None)


@pytest.mark.parametrize(("continues", "expected"), [(False, "Hello Hello"), (True, " Hello Hello")])
def test_the_leading_space_is_kept_only_after_text(continues, expected):
    assert "".join(map(TextStream(PIECES, continues=continues).push, [1, 259, 259])) == expected


def test_control_tokens_show_on_request():
    assert (TextStream(PIECES).push(1), TextStream(PIECES, special=frozenset([1])).push(1)) == ("", "<s>")


@pytest.mark.parametrize("stops", [[""], [3]])
def test_bad_stops_are_refused(stops):
    with pytest.raises(RequestError):
        TextStream(BYTES, stops)
