"""The Optax side: pytrees, `update`, and the saved state."""
