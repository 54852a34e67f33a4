"""What perplexity, divergence and multiple-choice scores are made of."""
