"""Runs many requests on one model: scheduling, sampling, drafting and the memory budget."""
