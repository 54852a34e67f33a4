"""`puna convert`: from Hugging Face folders to GGUF. `api` converts models and `adapter` converts LoRA adapters."""
