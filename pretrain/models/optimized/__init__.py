"""Faster modules with the parameters, outputs and gradients of the stock modules that they replace."""
