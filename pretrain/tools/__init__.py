"""Programs built on training."""
