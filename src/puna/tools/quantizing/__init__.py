"""Quantizing: `mixes` and `sizing` choose each tensor's format, `tensors` encodes, and `job` writes the file."""
