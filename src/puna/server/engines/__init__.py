"""Models in child processes: what is said to them, the child's side, the server's side, and the pool of them all."""
