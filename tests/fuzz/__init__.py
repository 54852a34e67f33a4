"""Feeds puna mutations of sound input, and accepts only a result or a PunaError.

    cd tests && python -m fuzz --help

Every case is decided by its target, the seed and its number, so one that fails can be run again alone.
"""
