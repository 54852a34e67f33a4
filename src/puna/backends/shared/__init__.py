"""Kernel logic that the CPU and GPU back ends share. A value is a vector on the one, and a scalar on the other."""
