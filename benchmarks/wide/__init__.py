"""The parts of `wide_timing.py`."""
