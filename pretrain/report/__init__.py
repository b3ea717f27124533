"""`pretrain report`: comparing runs. Nothing here imports torch."""
