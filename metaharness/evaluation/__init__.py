"""Runs a harness over tasks, resumably, and measures it."""
