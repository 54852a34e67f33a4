"""Ways to try a grammar without a model."""

import random

import numpy as np

from puna.errors import RequestError
from puna.text.grammar.constraint import Constraint
from puna.text.guide import Guidance, Guides


def guidance_for(tokenizer, **given):
    constraint = Constraint(tokenizer, **given)
    return Guidance(constraint.lark.source(constraint.rule))


def allowed(guide, tokenizer):
    masks = np.zeros((1, -(-tokenizer.size // 32)), np.uint32)
    if not guide.write(masks, []):
        masks[:] = 2**32 - 1
    return np.flatnonzero(np.unpackbits(masks.view(np.uint8), bitorder="little")[: tokenizer.size]).tolist()


def accepts(tokenizer, guidance, text):
    """Whether a model that follows the masks could write a text and end there, given the longest token each time."""
    (guide,) = Guides(tokenizer).make(guidance, 1)
    rest = text.encode()
    while rest:
        pieces = {tokenizer.piece(token): token for token in allowed(guide, tokenizer)}
        fitting = [
            piece for piece, token in pieces.items() if rest.startswith(piece) and token not in tokenizer.end_tokens
        ]
        if not fitting:
            return False
        guide.replay([pieces[max(fitting, key=len)]])
        rest = rest[len(max(fitting, key=len)) :]
    return guide.finished or tokenizer.eos in allowed(guide, tokenizer)


def babble(tokenizer, guidance, seed, favoured=b"", limit=600):
    """A random text that the masks allow, or None if it does not end."""
    (guide,) = Guides(tokenizer).make(guidance, 1)
    generator = random.Random(seed)
    written = []
    while not guide.finished:
        options = allowed(guide, tokenizer)
        if not options:
            raise RequestError(f"a dead end after {tokenizer.detokenize(written, special=True)!r}")
        liked = [token for token in options if token > 255 or token in favoured]
        token = generator.choice(liked if liked and generator.random() < 0.7 else options)
        if token in tokenizer.end_tokens:
            break
        if len(written) == limit:
            return None
        guide.replay([token])
        written.append(token)
    return tokenizer.detokenize(written, special=True)
