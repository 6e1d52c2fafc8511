"""Experiments on harnesses that exist already: `fork`, `ablate`, `gate` and `transfer`."""
