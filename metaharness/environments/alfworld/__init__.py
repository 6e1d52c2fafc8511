"""ALFWorld's text games (Shridhar, Yuan, Côté, Bisk, Trischler and Hausknecht, 2021)."""

from metaharness.environments.alfworld.tasks import load

__all__ = ["load"]
