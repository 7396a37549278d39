"""Benchmarks of nag_jax against other optimizers."""
