"""The test of convergence, for our methods and for any other optimizer."""
