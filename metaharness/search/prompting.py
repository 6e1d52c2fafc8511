"""The templates of what a search says to models."""

from pathlib import Path

import jinja2

EPISODE_CHARS = 24_000

PROMPTS = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "prompts"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def clipped(episode: str) -> str:
    """Of a long episode, the start and the end."""
    if len(episode) <= EPISODE_CHARS:
        return episode
    half = EPISODE_CHARS // 2
    return f"{episode[:half]}\n[The middle is left out.]\n{episode[-half:]}"
