"""The driver: `minimize`, `sweep` and their results."""
