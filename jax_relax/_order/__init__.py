"""The public functions that put items in order, match them, or wrap a solver."""
