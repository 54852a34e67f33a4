"""What runs in a model's worker process, which answers the calls in `puna.server.messages`."""
