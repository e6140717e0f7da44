"""Reductions, products and exact sums, each in the form that suits the platform."""
