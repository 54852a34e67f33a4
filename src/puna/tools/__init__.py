"""Tools that make, change, measure and time model files."""
