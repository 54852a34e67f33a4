"""Drafts that are trained for one model, and that guess its next tokens from its hidden states or its KV cache."""
