"""Loading, training and extending tokenizers."""
