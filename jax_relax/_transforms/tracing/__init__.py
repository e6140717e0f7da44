"""Traces a function into a graph, and runs that graph again."""
