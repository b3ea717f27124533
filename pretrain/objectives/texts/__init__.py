"""The clean texts that objectives turn into examples."""
