"""Axes, argument checks, the map interface, derivative rules and the threshold solver."""
