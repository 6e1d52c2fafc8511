"""Belief, Progress and Experience: state that an agent keeps outside its context.

This package imports nothing from the rest of metaharness.
"""
