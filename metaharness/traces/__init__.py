"""One episode as append-only JSON Lines."""
