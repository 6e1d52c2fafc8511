"""Searches for a better harness: propose, check, measure, commit, and give a verdict."""
