"""The public functions that treat each entry alone: gates, comparisons and rounding."""
