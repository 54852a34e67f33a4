"""What the page sends to be rendered."""

from typing import Annotated

import msgspec

MAX_TEXT = 1 << 20
MAX_ANSWER = 32 << 20  # bytes; a short text can refer many times to one long address
TOO_LARGE = b"{}"  # the answer in place of one that passes this, or the limit on memory

Index = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]


class Tail(msgspec.Struct, kw_only=True):
    """The end of a text, or by default the whole of one."""

    text: Annotated[str, msgspec.Meta(max_length=MAX_TEXT)]
    context: Index = 0  # how many of its first lines only reopen the containers that it begins in
    # The index of each of those containers in its parent, and then that of the first element to be rendered.
    path: Annotated[list[Index], msgspec.Meta(min_length=1, max_length=100)] = msgspec.field(
        default_factory=lambda: [0]
    )
    plain: bool = False  # whether highlighting and typesetting are left out, since they took too long
