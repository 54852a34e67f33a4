"""One file for each family of language models: its forward function, and its conversion."""
