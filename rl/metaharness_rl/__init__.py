"""Training for metaharness. Its public functions are in `metaharness_rl.api`."""

DEFAULT_RECIPE = "qwen3-8b"
