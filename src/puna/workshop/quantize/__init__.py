"""`puna quantize`: writing a model again in smaller formats.

`mixes` and `size_budget` choose each tensor's format, `encoders` computes its bytes, and `quantizer` writes the file.
"""
