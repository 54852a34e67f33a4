"""Offline jobs in OpenAI's batch format."""
