"""Follows a revived index or flag, with a float surrogate beside it, until it becomes a float."""
