"""A model on several machines. Ray starts the workers, carries their messages and authenticates them."""
