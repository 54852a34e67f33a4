"""The functions that change and measure models."""
