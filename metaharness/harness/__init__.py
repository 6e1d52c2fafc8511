"""Harnesses and memory snapshots as trees of files: on disk, in git, and shipped."""
