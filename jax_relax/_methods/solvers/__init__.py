"""Finds the threshold at which the weights of a row sum to `k`."""
