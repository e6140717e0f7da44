"""Reads a function as one dataflow graph, for `diagnose` and `relax`."""
