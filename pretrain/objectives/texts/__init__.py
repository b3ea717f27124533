"""The ways of cutting a corpus into the texts that objectives turn into examples."""
