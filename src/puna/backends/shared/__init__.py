"""What the CPU and GPU back ends share. In these kernels a value is a vector on the CPU, and a scalar on a GPU."""
