"""Renders Markdown as a tree of elements for the chat page. Only the renderer's child process imports this."""
