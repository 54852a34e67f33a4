"""Checks SentencePiece's precompiled character map, which the tokenizers library indexes without checking.

The map is a 32-bit byte count, a double-array trie of that size, and the NUL-ended replacements that its leaves
point to.
"""

import numpy as np

from puna.text.vocabulary import damaged

MAX_REPLACEMENT_BYTES = 256


def check_charsmap(charsmap: bytes) -> None:
    if not _is_sound(charsmap):
        raise damaged("its precompiled_charsmap is not a valid character map")


def _is_sound(charsmap: bytes) -> bool:
    trie_size = int.from_bytes(charsmap[:4], "little")
    replacements = charsmap[4 + trie_size :]
    if not trie_size or trie_size % 4 or not replacements.endswith(b"\0"):
        return False
    if replacements.decode(errors="replace").encode() != replacements:
        return False
    if max(map(len, replacements.split(b"\0"))) > MAX_REPLACEMENT_BYTES:
        return False

    units = np.frombuffer(charsmap, "<u4", trie_size // 4, 4).astype(np.int64)
    nodes = np.flatnonzero(units >> 31 == 0)  # the others are leaves
    # A node's children lie at this index XOR a byte, and its leaf, if bit 8 says it has one, at the index itself.
    children = nodes ^ (units[nodes] >> 10 << ((units[nodes] >> 9 & 1) * 8))
    if units[0] >> 31 or (children | 0xFF).max() >= len(units):
        return False
    starts = units[children[units[nodes] >> 8 & 1 == 1]] & 0x7FFFFFFF
    if starts.max(initial=0) >= len(replacements):
        return False
    inside_character = np.frombuffer(replacements, np.uint8)[starts] >> 6 == 0b10
    return not inside_character.any()
