"""Traces a function, and unfolds its jaxprs into one dataflow graph."""
