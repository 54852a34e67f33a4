"""The stages of gpu.py. A part of a stage is a generator of JSON rows, which runs in a process of its own."""
