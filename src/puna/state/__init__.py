"""What sequences keep between steps: the KV cache, recurrent state slots, the prefix cache and saved states."""
