"""`puna perplexity`: perplexity on a text, and the KL divergence from another model."""
