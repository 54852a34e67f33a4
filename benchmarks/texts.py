"""The fixed texts of the comparison."""

import random

PROSE = """\
The ferry leaves the north pier at ten past seven, and by then the market behind it has been open for two hours. \
Growers from the upper valley come down in the dark with onions, beans and early apples, and they sell to the cooks \
first, because the cooks pay in cash and do not argue. Whatever is left goes on the tables for everyone else.

Nobody planned the market. In 1911 a flood took away the only bridge, and for three summers all traffic had to cross \
by boat. Carts waited on the bank, sometimes for half a day, and their drivers began to trade with each other to pass \
the time. When the new bridge opened, four miles upstream, the town council expected the crowd to follow it. The crowd \
stayed where it was. A roof went up in 1926, drains followed in 1931, and electric light came only after the war.

The river has changed more than the town. Two dams now hold back the spring melt, so the water is lower in April and \
higher in August than it used to be. Gravel that once moved downstream every year has settled into islands, and \
willows have taken root on them. Pilots who learned the channel as children say that they have had to learn it twice.

Why keep a ferry at all? The bridge is free, and the boat loses money in nine months out of twelve. The usual answer \
is that the school is on one bank and half of its pupils live on the other. The honest answer may be simpler: people \
like to begin the day with eight minutes in which nothing can be hurried."""

CODE = '''\
def merge_intervals(items):
    """Join the intervals that touch or overlap, and return them in order."""
    merged = []
    for start, stop in sorted(items):
        if start > stop:
            raise ValueError(f"an interval starts at {start}, after its end at {stop}")
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], stop))
        else:
            merged.append((start, stop))
    return merged


def free_intervals(items, opening, closing):
    """The parts of the day that no interval covers."""
    free, cursor = [], opening
    for start, stop in merge_intervals(items):
        if start > cursor:
            free.append((cursor, min(start, closing)))
        cursor = max(cursor, stop)
    if cursor < closing:
        free.append((cursor, closing))
    return free
'''

REWRITE_TEXT = f'Copy this text exactly, but write "boat" wherever it says "ferry".\n\n{PROSE}'
REWRITE_CODE = f"Rewrite this code with `items` renamed to `intervals`. Give only the code.\n\n```python\n{CODE}```"
FREE_PROSE = "Write a long story about a lighthouse keeper who finds something on the beach."
CHAT_REQUESTS = (
    "How does a refrigerator keep food cold?",
    "Write an email that asks my landlord to fix the heating.",
    "What should I see on a three-day trip to Lisbon?",
    "Write a Python function that counts the words in a file, and explain it.",
    "Tell me a bedtime story about a fox who cannot sleep.",
    "Compare renting a home with buying one.",
)
QUESTION = "Why is the sky blue?"
LONG_QUESTION = f"Describe this text and this code.\n\n{PROSE}\n\n{CODE}"

_WORDS = ("river", "market", "bridge", "water", "school", "morning", "people", "green", "under", "old", "walk", "the")


def conversation(request):
    """It has a system message so that no engine adds a default one."""
    return [{"role": "system", "content": "You are a helpful assistant."}, {"role": "user", "content": request}]


def random_texts(count, words):
    """Each word is one token. `words` is their number in a text, or the least and the most."""
    least, most = (words, words) if isinstance(words, int) else words
    return [" ".join(random.choices(_WORDS, k=random.randint(least, most))) for _ in range(count)]
