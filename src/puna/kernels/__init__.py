"""A small typed language for kernels: Python functions are traced to a neutral form, printed, compiled and cached."""
