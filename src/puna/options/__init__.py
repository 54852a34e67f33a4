"""The tables of generation options and of load settings. Nothing here imports NumPy or the engine.

Each table is a `TypedDict`, so type checkers and editors see it as the keywords of a function. Flags, HTTP fields,
Modelfile parameters, the sampling kernel's record, docstrings and the tables of docs/python.md are made from it.
"""

from puna.options.generation import ChatKeywords, GenerateKeywords
from puna.options.loading import FitKeywords, LoadKeywords

__all__ = ["ChatKeywords", "FitKeywords", "GenerateKeywords", "LoadKeywords"]
