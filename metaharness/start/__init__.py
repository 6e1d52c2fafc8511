"""First steps: `demo`, `init`, `doctor` and `play`."""
