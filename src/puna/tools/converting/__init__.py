"""From Hugging Face folders to GGUF: `model` and `adapter` do the converting, and the others read what they need."""
