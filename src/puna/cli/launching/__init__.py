"""`puna launch`: running a coding agent against a model."""
