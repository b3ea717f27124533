"""Loading tokenizers from their files, and adding words to them."""
