"""Weight formats. Importing the modules that describe them fills the two tables."""

from puna.quant import codebook, linear  # noqa: F401
from puna.quant.format import BY_ID, FORMATS, INDICES, Format

__all__ = ["BY_ID", "FORMATS", "INDICES", "Format"]
