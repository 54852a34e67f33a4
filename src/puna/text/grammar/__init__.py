"""Constraints on what a model may write. Each becomes a grammar in the Lark dialect of llguidance."""
