"""The parts of `compare.py`.

`cases` is the table of what is measured, and `peers` is the table of who runs it. A case hands the same job to each
engine of its interface, and an engine that has no method for that job is left out.
"""
