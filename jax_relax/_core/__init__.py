"""Axes, argument checks, derivative rules and the threshold solver."""
