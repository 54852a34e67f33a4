"""The chat page: static files that talk only to the server that sent them, and the rendering of their Markdown."""
