"""A small typed language for kernels. Python functions are traced to an IR, printed, compiled and cached."""
