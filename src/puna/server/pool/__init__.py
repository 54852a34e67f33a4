"""The server's side of the worker processes: starting, supervising and unloading them."""
