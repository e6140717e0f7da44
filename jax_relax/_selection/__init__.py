"""The public functions that make a choice."""
