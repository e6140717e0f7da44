"""Losses for the sparse maps, and the log-density of a relaxed sample."""
