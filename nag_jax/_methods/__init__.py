"""One file for each method, with its equations."""
