"""`terminal:PATH`: tasks in Harbor's layout, each episode in a container of its own."""

from metaharness.environments.terminal.tasks import load

__all__ = ["load"]
