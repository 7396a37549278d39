"""The four experiments of arXiv:1910.09158. Run `python -m examples.paper --help`."""
